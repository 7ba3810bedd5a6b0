"""The GIL, Ctrl-C and logging."""

import logging
import signal

import pytest

import rowire
from jobs import in_thread, results


def test_a_waiting_call_lets_other_threads_run(job):
    first, second = (pair := job("dist_sync", 2)).workers
    pair.everyone(lambda kv: kv.init(0, shape=1))
    first.push(0, [1])
    table = first.table(0)
    waiting = [
        in_thread(first.pull, 0),
        in_thread(first.pull_async(0).wait),
        in_thread(table.__getitem__, 0),
    ]
    assert not any(call.done() for call in waiting)
    second.push(0, [2])
    assert results(waiting) == [3, 3, 3]


# A second thread says when to press Ctrl-C. It can run only because the call has let go of the GIL.
BLOCKED = """
    import signal, threading, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    entered = threading.Event()

    def announce():
        entered.wait()
        time.sleep(0.2)
        print("waiting")

    threading.Thread(target=announce).start()
    {setup}
    try:
        entered.set()
        {call}
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    "call",
    [
        'rowire.create("dist_sync", root="./root", rank=0, workers=2)',
        'rowire.connect(root="./root")',
        'rowire.serve(root="./root", workers=0, servers=1)',
    ],
)
def test_ctrl_c_ends_a_start(processes, call):
    process = processes.python(BLOCKED.format(setup="", call=call))
    assert process.line() == "waiting"
    process.send_signal(signal.SIGINT)
    assert process.finish() == "interrupted"


@pytest.mark.parametrize(
    "call", ["kv.pull(0)", "kv.pull_async(0).wait()", "kv.table(0)[0]", "kv.barrier()"]
)
def test_ctrl_c_ends_a_wait_and_the_store_goes_on(processes, root, call):
    setup = 'kv = rowire.create("dist_sync"); kv.init(0, shape=1); kv.push(0, [1])'
    source = BLOCKED.format(setup=setup, call=call) + "    print(kv.pull(0)[0])"
    process = processes.python(source, ROWIRE_ROOT=root, ROWIRE_WORKERS=2, ROWIRE_RANK=1)
    with rowire.create("dist_sync", root=root, workers=2, rank=0, timeout=60) as kv:
        kv.init(0, shape=1)
        assert process.line() == "waiting"
        process.send_signal(signal.SIGINT)
        assert process.line() == "interrupted"
        kv.push(0, [2])
    assert process.finish() == "3.0"


def test_ctrl_c_inside_an_updater_is_not_swallowed(local):
    local.init(0, shape=1)
    local.set_updater(lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        local.pushpull(0, [1])


def test_the_engines_lines_reach_logging(caplog):
    with caplog.at_level(logging.INFO, "rowire"), rowire.create("dist_sync"):
        (record,) = [record for record in caplog.records if "no launcher" in record.message]
    assert (record.name, record.levelname) == ("rowire", "INFO")
    assert record.filename.endswith(".rs")


def test_a_warning_is_logged_while_its_call_still_waits(processes):
    """The first comes after half of the timeout, or 10 s."""
    source = """
        import logging

        class Leave(logging.Handler):
            def emit(self, record):
                sys.exit(record.getMessage())

        logging.getLogger("rowire").addHandler(Leave(logging.WARNING))
        rowire.create("dist_sync", root="./root", rank=0, workers=2, timeout=2)
    """
    process = processes.python(source)
    process.finish(1)
    assert process.logged.startswith("still waiting")
