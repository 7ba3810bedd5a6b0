"""`rowire.torch.Optimizer`, beside PyTorch's own optimizers."""

import copy

import pytest

import rowire


@pytest.fixture
def rt(torch):
    import rowire.torch

    return rowire.torch


def train(torch, module, optimizer, scheduler, steps):
    """Every step names every row, so that dense and sparse momentum agree."""
    for step in steps:
        optimizer.zero_grad()
        (module(torch.tensor([0, 1, 2, 3, step % 4])) - step).square().sum().backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [("ExponentialLR", {"gamma": 0.5}), ("OneCycleLR", {"max_lr": 0.1, "total_steps": 10})],
)
def test_a_scheduler_drives_the_servers_rule(kv, torch, rt, name, options):
    theirs = torch.nn.Embedding(4, 2)
    ours = rt.Embedding(kv.init(0, theirs.weight))
    for module, optimizer in [
        (ours, rt.Optimizer(ours, rowire.SGD(0.1, momentum=0.9))),
        (theirs, torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9)),
    ]:
        scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **options)
        train(torch, module, optimizer, scheduler, range(8))
    torch.testing.assert_close(ours(torch.arange(4)), theirs.weight)


def test_a_run_resumes_from_a_checkpoint_and_state_dicts(kv, torch, rt, tmp_path):
    module = rt.Embedding(kv.init(0, shape=(4, 2)))

    def start():
        optimizer = rt.Optimizer(module, rowire.Adam(0.1))
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    first = start()
    train(torch, module, *first, range(3))
    kv.save(tmp_path / "tables")
    torch.save([each.state_dict() for each in first], tmp_path / "rest")
    train(torch, module, *first, range(3, 7))
    whole = module.table[:].tolist()
    for resumed in (first, start()):
        kv.load(tmp_path / "tables")
        for each, state in zip(resumed, torch.load(tmp_path / "rest"), strict=True):
            each.load_state_dict(state)
        train(torch, module, *resumed, range(3, 7))
        assert module.table[:].tolist() == whole


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_round_has_its_own_rate_while_workers_prefetch(job, torch, rt, transport):
    def run(kv):
        module, ids = rt.Embedding(kv.init(0, shape=2, partition="range")), torch.arange(2)
        optimizer, seen = rt.Optimizer(module, rowire.SGD(1)), []
        for step in range(20):
            rows = module(ids)
            module.prefetch(ids)
            rows.sum().backward()
            optimizer.param_groups[0]["lr"] = 2.0**step
            optimizer.step()
            seen.append(rows.tolist())
        return seen

    one_step_old = [[2 - 2 ** max(step, 1)] * 2 for step in range(20)]
    assert job("dist_sync", 2, 2, transport=transport).everyone(run) == [one_step_old] * 2


def test_each_group_has_its_own_settings(local, torch, rt):
    a, b, c = (rt.Embedding(local.init(key, shape=1)) for key in "abc")
    groups = [{"params": torch.nn.ModuleList([a, b])}, {"params": c, "lr": torch.tensor(2.0)}]
    optimizer = rt.Optimizer(groups, rowire.SGD(1))

    def closure():
        sum(module(torch.tensor(0)) for module in (a, b, c)).backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    optimizer.param_groups[1]["lr"].mul_(2)
    optimizer.step(closure)
    assert [module.table[0] for module in (a, b, c)] == [-2, -2, -6]


def test_modules_that_share_a_table_share_its_round(local, torch, rt):
    local.init(0, shape=1)
    modules = [rt.Embedding(local.table(0)) for _ in range(2)]
    optimizer = rt.Optimizer(modules + modules, rowire.Adagrad(1))
    sum(module(torch.tensor(0)) for module in modules).backward()
    optimizer.step()
    assert local.pull(0) == pytest.approx([-1])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_the_rows_too(local, torch, rt, set_to_none):
    module = rt.Embedding(local.init(0, shape=1, fill=1))
    optimizer = rt.Optimizer(module, rowire.SGD(1, weight_decay=0.5))
    module(torch.tensor(0)).backward()
    optimizer.zero_grad(set_to_none)
    optimizer.step()
    assert module.table[0] == 1


def test_a_copy_steps_the_copied_modules(local, torch, rt):
    module = rt.Embedding(local.init(0, shape=1))
    module, optimizer = copy.deepcopy((module, rt.Optimizer(module, rowire.SGD(1))))
    for _ in range(2):
        optimizer.zero_grad()
        module(torch.tensor(0)).backward()
    optimizer.step()
    assert module.table[0] == -1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_unscales_and_an_overflow_is_an_empty_round(
    job, torch, rt, unscale_first, dtype
):
    def step(kv):
        a, b = (rt.Embedding(kv.init(key, shape=2, dtype=dtype)) for key in "ab")
        optimizer, scaler = rt.Optimizer([a, b], rowire.SGD(1)), torch.amp.GradScaler("cpu", 8)
        ids = torch.tensor([kv.rank])
        scaler.scale((a(ids) + b(ids)).float().sum() * [3, torch.inf][kv.rank]).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return a.table[:].tolist(), b.table[:].tolist(), scaler.get_scale()

    assert job("dist_sync", 2).everyone(step) == [([-3, 0], [-3, 0], scale) for scale in (8, 4)]


def test_bad_arguments_are_refused(local, torch, rt):
    module, dense, rule = rt.Embedding(local.init(0, shape=1)), torch.nn.Linear(1, 1), rowire.SGD(1)
    for error, text, arguments in [
        (rowire.BadType, "rowire.SGD", (module, torch.optim.SGD)),
        (rowire.BadType, "not a Parameter", (dense.parameters(), rule)),
        (rowire.BadValue, "no rowire.torch.Embedding", (dense, rule)),
        (rowire.BadValue, "no rowire.torch.Embedding", ([], rule)),
        (rowire.BadType, '"params"', ([{"lr": 1}], rule)),
        (rowire.BadType, "lr must be a number", ([{"params": module, "lr": "1"}], rule)),
        (rowire.BadValue, "two groups", ([{"params": module}] * 2, rule)),
    ]:
        with pytest.raises(error, match=text):
            rt.Optimizer(*arguments)
