"""How a process leaves its job."""

import textwrap

import pytest


def test_a_worker_that_exits_without_close_lets_the_others_finish(processes):
    source = """
        kv = rowire.create("dist_async")
        total = kv.init("total", shape=3, update="add", partition="range")
        if kv.rank == 0:
            kv.push("total", [1, 1, 1])
            sys.exit()
        for _ in range(200):
            kv.push("total", [1, 1, 1])
        while total[:].min() < 401:
            pass
        print(*total[:])
    """
    outputs = [worker.finish() for worker in processes.workers(source, 3)]
    assert outputs == ["", "401.0 401.0 401.0", "401.0 401.0 401.0"]


FAILING = """
    def fail():
        raise RuntimeError("out of data")

    kv = rowire.create("dist_sync")
    print("joined")
    input()
    if kv.rank == 1:
        {ending}
    try:
        kv.barrier()
    except rowire.PeerLost as error:
        print(error)
"""


@pytest.mark.parametrize("ending", ["fail()", "with kv: fail()"])
def test_an_uncaught_exception_leaves_at_once_and_tells_the_others(processes, ending):
    survivor, failing = processes.workers(FAILING.format(ending=ending), 2)
    assert survivor.line() == failing.line() == "joined"
    failing.stdin.write(b"\n")
    failing.finish(1)  # Closing would have waited for the survivor, which waits for us.
    survivor.stdin.write(b"\n")
    assert "RuntimeError: out of data" in survivor.finish()


def test_a_killed_worker_is_named(processes):
    source = """
        kv = rowire.create("dist_sync")
        print("joined")
        if kv.rank == 1:
            input()
        try:
            kv.barrier()
        except rowire.PeerLost as error:
            print(error.rank, error.address.startswith("127.0.0.1:"))
    """
    survivor, victim = processes.workers(source, 2)
    assert survivor.line() == victim.line() == "joined"
    victim.kill()
    assert survivor.finish() == "1 True"


def test_exit_handlers_find_the_store_open(processes):
    source = """
        import atexit
        atexit.register(lambda: print(kv.pull(0)))
        kv = rowire.create("dist_sync")
        kv.init(0, 7)
    """
    assert processes.python(source).finish() == "7"


def test_a_child_of_multiprocessing_closes_too(processes):
    source = """
        import multiprocessing

        def work(rank):
            kv = rowire.create("dist_sync", root="./root", rank=rank, workers=2)
            kv.init(0, shape=2, partition="range")
            kv.push(0, [1, 1])
            if rank == 1:
                print(*kv.pull(0))

        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=[rank]) for rank in range(2)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        sys.exit(any(worker.exitcode for worker in workers))
    """
    process = processes.python(source)
    assert (process.finish(), process.logged) == ("2.0 2.0", "")


def test_threads_that_are_busy_in_rowire_do_not_crash_the_exit(processes):
    source = textwrap.dedent("""
        import contextlib, logging, threading, time

        def slowly_add(key, pushed, stored):
            time.sleep(0.001)
            stored += pushed

        def in_daemon(function, **options):
            def run():
                with contextlib.suppress(rowire.Error):
                    function(**options)
            threading.Thread(target=run, daemon=True).start()

        def push_for_ever():
            while True:
                guest.push_async(0, np.ones(1, np.float32))
                guest.pull(0)

        logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
        pool = {"root": f"./root-{os.getpid()}", "workers": 0, "servers": 1}
        in_daemon(rowire.serve, updaters={"slow": slowly_add}, **pool)
        guest = rowire.connect(root=pool["root"])
        guest.init(0, shape=1, update="slow")
        in_daemon(push_for_ever)
        while guest.pull(0) < 5:
            pass
    """)
    for process in [processes.python(source) for _ in range(6)]:
        assert (process.finish(), process.logged) == ("", "")


def test_a_signal_handler_may_close_a_store_that_is_closing(processes):
    source = """
        import signal

        kv = rowire.create("dist_async")
        kv.barrier()
        if kv.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: print(kv.close(), flush=True))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            input()
        kv.close()
    """
    closing, other = processes.workers(source, 2)
    assert closing.line() == "None"
    other.stdin.write(b"\n")
    other.finish()
    closing.finish()


def test_a_child_of_multiprocessing_that_raises_leaves_at_once(processes):
    source = """
        import multiprocessing

        def work():
            kv = rowire.create("dist_sync")
            kv.barrier()
            if kv.rank == 1:
                raise RuntimeError("out of data")
            try:
                kv.barrier()
            except rowire.PeerLost as error:
                print(error)

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """
    survivor, failing = processes.workers(source, 2)
    assert "failed: it raised" in survivor.finish()
    failing.finish()


def test_a_forked_child_does_not_hold_its_parents_port(processes):
    source = """
        kv = rowire.create("dist_sync", root="127.0.0.1:0", workers=1)
        address = kv.links()[0].address
        reading, writing = os.pipe()
        if os.fork() == 0:
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)
        kv.close()
        rowire.create("dist_sync", root=address, workers=1).close()
    """
    processes.workers(source, 1)[0].finish()
