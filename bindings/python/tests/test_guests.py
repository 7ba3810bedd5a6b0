"""Tables that cross into another process."""

import copy
import pickle

import pytest

import rowire


@pytest.mark.parametrize("token", [None, "secret", False])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_table_reconnects_in_a_pool(processes, method, token):
    source = f"""
        import multiprocessing

        def double(table, row):
            table[row] = 2 * table[row]

        if __name__ == "__main__":
            kv = rowire.create("dist_sync", token={token!r})
            table = kv.init("x", np.arange(6))
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.starmap(double, [(table, row) for row in range(6)])
            print(*table[:])
    """
    process = processes.python(source)
    assert (process.finish(), process.logged) == ("0 2 4 6 8 10", "")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_forked_child_uses_its_table_and_leaves_its_parents_store_alone(processes, transport):
    source = """
        import pytest
        kv = rowire.create("dist_sync")
        table = kv.init("x", shape=2, update="add")
        call = kv.pull_async("x")
        if os.fork() == 0:
            table[0] = 5
            pytest.raises(rowire.Closed, kv.pull, "x").match("forked")
            pytest.raises(rowire.Closed, call.wait).match("forked")
            kv.close()
            sys.exit()
        assert os.wait()[1] == 0
        print(*kv.pushpull("x", [1, 1]))
    """
    process = processes.python(source, ROWIRE_TRANSPORT=transport)
    assert (process.finish(), process.logged) == ("6.0 1.0", "")


@pytest.mark.usefixtures("torch")
def test_the_workers_of_a_data_loader_read_a_table(processes):
    source = """
        import torch
        table = rowire.create("dist_sync").init("x", np.arange(8).reshape(4, 2))
        loader = torch.utils.data.DataLoader(table, batch_size=2, num_workers=2)
        for epoch in range(2):
            print(*(batch.sum().item() for batch in loader))
    """
    assert processes.python(source).finish() == "6 22\n6 22"


def test_a_pickle_describes_its_table_and_says_when_the_job_has_ended():
    with rowire.create("dist_async") as kv:
        pickled = pickle.dumps(kv.init("x", shape=(3, 2)))
    table = pickle.loads(pickled)
    assert (table.key, table.shape, table.dtype, len(table)) == ("x", (3, 2), "float32", 3)
    with pytest.raises(rowire.Closed, match="ended"):
        table[0]


def test_a_pickle_holds_no_token_that_came_from_the_environment(monkeypatch):
    monkeypatch.setenv("ROWIRE_TOKEN", "hunter2")
    with rowire.create("dist_async") as kv:
        pickled = pickle.dumps(kv.init("x", [4, 5]))
        assert b"hunter2" not in pickled
        monkeypatch.delenv("ROWIRE_TOKEN")
        with pytest.raises(rowire.BadSetting, match="it has a token"):
            pickle.loads(pickled)[1]
        monkeypatch.setenv("ROWIRE_TOKEN", "hunter2")
        assert pickle.loads(pickled)[1] == 5


LOAD_A_PICKLE = """
    import pickle
    try:
        print(pickle.loads(bytes.fromhex(os.environ["PICKLE"]))[1])
    except rowire.BadSetting as error:
        print(error)
"""


@pytest.mark.parametrize("token", [None, "hunter2"])
def test_a_pickle_admits_nobody_who_could_not_join_without_it(processes, tmp_path, token):
    with rowire.create("dist_async", token=token) as kv:
        table = kv.init("x", [4, 5])
        pickled = pickle.dumps(table)
        assert (token or kv._derived_token()).encode() not in pickled
        assert copy.deepcopy(table)[1] == 5
        stranger = processes.python(LOAD_A_PICKLE, PICKLE=pickled.hex(), XDG_CONFIG_HOME=tmp_path)
        assert "ROWIRE_TOKEN" in stranger.finish()
        owner = processes.python(LOAD_A_PICKLE, PICKLE=pickled.hex(), ROWIRE_TOKEN=token or "")
        assert owner.finish() == "5"


def test_a_pool_joins_on_a_host_that_lacks_the_key(processes, root, tmp_path):
    source = """
        import multiprocessing, operator

        if __name__ == "__main__":
            table = rowire.connect().table("x")
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(operator.getitem, (table, 1)))
    """
    with rowire.create("dist_async", root=root, workers=1) as kv:
        kv.init("x", [4, 5])
        guest = processes.python(source, ROWIRE_ROOT=root, XDG_CONFIG_HOME=tmp_path)
        assert guest.finish().split() == ["5", "5"]


@pytest.mark.parametrize("token", [True, 0, 4711, 47.11, "4711", "True", "", ["4711"]])
def test_true_and_numbers_are_no_tokens(token):
    with pytest.raises(rowire.BadSetting, match="token") as refusal:
        rowire.create("dist_async", token=token)
    assert "47" not in str(refusal.value)


def test_false_opens_a_job(processes, tmp_path):
    with rowire.create("dist_async", token=False) as kv:
        pickled = pickle.dumps(kv.init("x", [4, 5])).hex()
        assert (
            processes.python(LOAD_A_PICKLE, PICKLE=pickled, XDG_CONFIG_HOME=tmp_path).finish()
            == "5"
        )


def test_a_pickle_does_not_take_another_table_for_its_own():
    with rowire.create("dist_async") as kv:
        table = pickle.loads(pickle.dumps(kv.init("x", shape=3)))
        kv.delete("x")
        kv.init("x", shape=4)
        with pytest.raises(KeyError, match="deleted"):
            table[0]


def test_a_local_stores_table_stays_in_its_process(local):
    with pytest.raises(rowire.BadValue, match="local store"):
        pickle.dumps(local.init("x", shape=1))
