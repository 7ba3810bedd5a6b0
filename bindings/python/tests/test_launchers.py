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
