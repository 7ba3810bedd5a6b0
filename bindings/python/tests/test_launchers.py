"""The real torchrun and the `rowire` command."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

import rowire

SUM_OF_RANKS = """
    kv = rowire.create("dist_sync")
    kv.init(0, shape=kv.num_workers, partition="range")
    total = kv.pushpull(0, [kv.rank + 1] * kv.num_workers)
    os.write(1, f"{kv.rank}:{kv.num_servers}:{total.min():g}\\n".encode())
"""
BESIDE_GLOO = """
    import torch.distributed
    assert kv.rank == int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.mark.usefixtures("torch")
def test_torchrun_on_one_node_needs_no_setting(processes, isolated):
    script = processes.script(SUM_OF_RANKS)
    process = processes.start(*isolated, *TORCHRUN, "--nproc-per-node=2", script)
    assert sorted(process.finish().split()) == ["0:2:3", "1:2:3"]


@pytest.mark.usefixtures("torch")
def test_torchrun_on_two_nodes_carries_the_address_in_its_store(processes, isolated):
    script = processes.script(SUM_OF_RANKS + BESIDE_GLOO)
    options = ["--nnodes=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    first, second = (shlex.join([*TORCHRUN, *options, f"--node-rank={n}", script]) for n in (0, 1))
    both = f"{first} & {second} && wait $!"
    process = processes.start(*isolated, "sh", "-c", both, GLOO_SOCKET_IFNAME="lo")
    lines = process.finish().splitlines()
    assert sorted(line for line in lines if "Gloo" not in line and line) == ["0:2:3", "1:2:3"]


SPAWN = """
    import torch.distributed as dist, torch.multiprocessing

    def main(rank):
        {}

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.mark.usefixtures("torch")
def test_the_ranks_of_a_process_group_share_a_job_and_keep_its_token_to_themselves(
    processes, isolated
):
    main = """
        for method in "tcp://127.0.0.1:29500", f"file://{os.getcwd()}/group":
            dist.init_process_group("gloo", method, rank=rank, world_size=2)
            for _ in range(2):
                with rowire.create("dist_sync", transport="tcp") as kv:
                    assert (kv.rank, kv.num_workers) == (rank, 2)
                    assert kv.init(0, shape=1) and kv.pushpull(0, [rank + 1]) == 3
                    posted = dist.distributed_c10d._get_default_store().get("rowire/group").decode()
                    assert posted == kv._invitation() and "," not in posted
            with rowire.create("dist_sync", workers=1) as alone:
                assert alone.num_workers == 1
            dist.barrier()
            dist.destroy_process_group()
    """
    script = processes.script(SPAWN.format(main))
    processes.start(*isolated, sys.executable, script, GLOO_SOCKET_IFNAME="lo").finish()


@pytest.mark.usefixtures("torch")
def test_a_spawned_rank_does_not_train_alone_before_its_group_exists(processes):
    main = 'rowire.create("local"), rowire.create("dist_sync", workers=1)'
    processes.python(SPAWN.format(main)).finish()
    process = processes.python(SPAWN.format('rowire.create("dist_sync")'))
    process.finish(1)
    assert "call create after init_process_group" in process.logged


def test_nor_does_a_rank_that_lightning_has_started(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(rowire.BadSetting, match="would train alone"):
        rowire.create("dist_sync")


@pytest.mark.usefixtures("torch")
def test_start_timeout_bounds_the_wait_for_a_store_that_rank_0_hosts(processes, isolated):
    source = """
        import subprocess

        if os.environ["RANK"] == "1":
            try:
                rowire.create("dist_sync", start_timeout=0.2)
            except rowire.Timeout:
                first = subprocess.Popen([sys.executable, __file__], env=os.environ | {"RANK": "0"})
    """
    script = processes.script(source + SUM_OF_RANKS.replace("\n    ", "\n        "))
    run = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}
    process = processes.start(*isolated, sys.executable, script, **run)
    assert sorted(process.finish().split()) == ["0:2:3", "1:2:3"]


def test_a_path_may_begin_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for root in "~/root", Path("~/root"), b"~/root":
        with rowire.create("dist_async", root=root, workers=1):
            assert (tmp_path / "root").exists()


def test_the_command_and_the_module_are_one_program(processes):
    for program in ([Path(sys.executable).with_name("rowire")], [sys.executable, "-m", "rowire"]):
        assert processes.start(*program, "--version").finish() == f"rowire {rowire.__version__}"
        processes.start(*program, "no-such-command").finish(2)


def test_rowire_launch_starts_servers_and_workers(processes):
    worker = [sys.executable, processes.script(SUM_OF_RANKS)]
    process = processes.start(sys.executable, "-m", "rowire", "launch", "-n3", "-s2", "--", *worker)
    assert sorted(process.finish().split()) == ["0:2:6", "1:2:6", "2:2:6"]


def test_ctrl_c_ends_rowire_serve(processes, root, request):
    # A shell's background job ignores SIGINT, and the server would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    pool = {"ROWIRE_ROOT": root, "ROWIRE_WORKERS": 0, "ROWIRE_SERVERS": 1}
    server = processes.start(sys.executable, "-m", "rowire", "serve", **pool)
    rowire.connect(root=root, timeout=60).close()
    server.send_signal(signal.SIGINT)
    server.finish(-signal.SIGINT)
