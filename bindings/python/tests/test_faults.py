"""Workers that seem dead and are not, and jobs that die and resume."""

import signal
import sys

import numpy as np
import pytest

import rowire
from jobs import DEADLINE, in_thread


def test_a_worker_that_holds_the_gil_is_not_taken_for_dead(processes, monkeypatch):
    monkeypatch.setenv("ROWIRE_PEER_TIMEOUT", "3")
    source = """
        import ctypes
        kv = rowire.create("dist_sync")
        kv.init(0, shape=2, partition="range")
        if kv.rank == 0:
            ctypes.PyDLL(None).sleep(7)  # A PyDLL keeps the GIL.
        print(kv.pushpull(0, [1, 1]).tolist())
    """
    assert [worker.finish() for worker in processes.workers(source, 2)] == ["[2.0, 2.0]"] * 2


@pytest.mark.usefixtures("torch")
def test_a_sync_job_resumes_from_its_checkpoint_when_torchrun_restarts_it(processes, isolated):
    source = """
        import signal
        folder, fatal_step = sys.argv[1], int(sys.argv[2])
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        kv = rowire.create("dist_sync", deterministic=True)
        weights = kv.init("w", shape=(64, 4), partition="range", update=rowire.Adam(0.1))
        progress = kv.init("step", shape=1, dtype="int64")
        if restarts:
            kv.load(folder)
        first = int(progress[0])
        for step in range(first, 12):
            if (step, kv.rank, restarts) == (fatal_step, 1, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            ids = np.random.default_rng([step, kv.rank]).integers(64, size=16)
            kv.push("w", weights[ids] - 1, ids=ids)
            if step % 5 == 4:
                progress[0] = step + 1
                kv.save(folder)
        if kv.rank == 0:
            print(first, kv.pull("w").tobytes().hex())
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*isolated, *torchrun, "--max-restarts=1", processes.script(source)]
    jobs = [processes.start(*command, name, step) for name, step in [("whole", -1), ("cut", 7)]]
    whole, resumed = (job.finish(deadline=120).split() for job in jobs)
    assert (whole[0], resumed[0]) == ("0", "5")
    assert whole[1] == resumed[1]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_worker_that_was_given_up_changes_nothing_when_it_wakes(processes, root, transport):
    job = {"root": str(root), "workers": 2, "servers": 1, "peer_timeout": 3, "timeout": DEADLINE}
    serving = in_thread(rowire.serve, server_id=0, **job)
    sleeper = processes.python(f"""
        import signal
        kv = rowire.create("dist_async", rank=1, transport="{transport}", **{job})
        kv.init("w", shape=(1 << 16, 64), update="add")
        ones = np.ones((1 << 16, 64), np.float32)
        kv.pushpull("w", ones)
        pushes = [kv.push_async("w", ones) for _ in range(3)]
        os.kill(os.getpid(), signal.SIGSTOP)
        kv.pushpull("w", ones)
    """)
    with rowire.create("dist_async", rank=0, **job) as kv:
        table = kv.init("w", shape=(1 << 16, 64), update="add")
        with pytest.raises(rowire.PeerLost, match="worker 1"):
            kv.barrier()
        table[...] = np.zeros(table.shape, np.float32)
        sleeper.send_signal(signal.SIGCONT)
        sleeper.finish(status=1)
        assert not table[...].any()
    serving.result(DEADLINE)
