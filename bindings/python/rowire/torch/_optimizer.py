"""PyTorch's interface to an optimizer that runs on the servers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _rules
from .._errors import BadType, BadValue
from ._embedding import Embedding, push_round


@dataclasses.dataclass
class _Target:
    """A table, by the modules that look it up."""

    modules: list[Embedding]
    group: int
    # What the servers are known to have.
    rule: _rules.Optimizer | None = None

    def set_rule(self, rule: _rules.Optimizer) -> None:
        table = self.modules[0].table
        table._connected().set_optimizer(rule, keys=[table.key])


class Optimizer(torch.optim.Optimizer):
    """Steps `Embedding` modules, with `rule` as their tables' update rule.

    Each of `param_groups` has the rule's fields, such as "lr". A change reaches the servers before
    the next step's push, so schedulers work. Every worker must make the same changes.

    The rule's state is on the servers: `Store.save` has it, and `state_dict` only the settings.

    Args:
        modules: An `Embedding`, a model that contains some, or several of either. Or else groups,
            as dicts with such "params" and any settings of their own.
        rule: A `rowire.SGD`, `rowire.Adagrad` or `rowire.Adam`.
    """

    # So a GradScaler calls `step` even after an overflow, and no worker misses a round.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        modules: torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]],
        rule: _rules.Optimizer,
    ) -> None:
        _rules.check_optimizer(rule)
        self._rule = rule
        self._targets: list[_Target] = []
        given = _as_list(modules)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        super().__init__(groups, dataclasses.asdict(rule))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group whose "params" are modules, and give their tables its rule."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise BadType(f'a group must be a dict with modules as "params", not {param_group!r}')
        modules = _embeddings(param_group["params"])
        targets: dict[object, _Target] = {}
        for module in modules:
            target = targets.setdefault(_identity(module), _Target([], len(self.param_groups)))
            target.modules.append(module)
        for target in self._targets:
            if _identity(target.modules[0]) in targets:
                raise BadValue(f"{target.modules[0].table!r} has one rule, but is in two groups")
        rule = self._rule_of(self.defaults | param_group)
        # The first step sends it again, since a `Store.load` may come between.
        for target in targets.values():
            target.set_rule(rule)
        super().add_param_group(param_group | {"params": [module._leaf for module in modules]})
        self._targets += targets.values()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push one round to each table, an empty one if it has no gradients, and drop them."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._unscale()
        rules = [self._rule_of(group) for group in self.param_groups]
        for target in self._targets:
            if target.rule != rules[target.group]:
                target.set_rule(rules[target.group])
                target.rule = rules[target.group]
        # Every table gets its round even if one raises, or it would fall behind other workers'.
        with contextlib.ExitStack() as rounds:
            for target in reversed(self._targets):
                rounds.callback(push_round, target.modules)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups' settings. The next step sends them to the servers."""
        super().load_state_dict(state_dict)
        for target in self._targets:
            target.rule = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rule": self._rule, "_targets": self._targets}

    def _rule_of(self, group: dict[str, Any]) -> _rules.Optimizer:
        # A loaded group lacks the settings that are newer than its state.
        settings = {name: _plain(group[name]) for name in vars(self._rule) if name in group}
        return dataclasses.replace(self._rule, **settings)

    def _unscale(self) -> None:
        """A GradScaler sets these two attributes for the length of a step."""
        if getattr(self, "found_inf", False):
            self.zero_grad()
        elif (scale := getattr(self, "grad_scale", None)) is not None:
            for group in self.param_groups:
                for grad in (leaf.grad for leaf in group["params"] if leaf.grad is not None):
                    grad._values().div_(scale.to(grad.device))


def _as_list(things: Any) -> list[Any]:
    is_one = isinstance(things, torch.nn.Module | torch.Tensor | dict)
    return [things] if is_one or not isinstance(things, Iterable) else list(things)


def _embeddings(models: Any) -> list[Embedding]:
    """Those in these models, in order and each once."""
    found: dict[Embedding, None] = {}
    for model in _as_list(models):
        if not isinstance(model, torch.nn.Module):
            raise BadType(f"this optimizer takes modules, not a {type(model).__name__}")
        found |= dict.fromkeys(each for each in model.modules() if isinstance(each, Embedding))
    if not found:
        raise BadValue("there is no rowire.torch.Embedding to optimize; pass one, or its model")
    return list(found)


def _identity(module: Embedding) -> object:
    """The same for all handles of a table."""
    return module.table._connected(), module.table.key


def _plain(setting: Any) -> Any:
    """A scheduler changes a tensor in place, which would hide the change."""
    return setting.item() if isinstance(setting, torch.Tensor) else setting
