"""From keywords to the engine's settings."""

import os
from collections.abc import Container, Mapping
from typing import Any

from . import _native
from ._errors import BadSetting
from ._torchrun import TorchStore
from ._updaters import Adapter, Updater


def configure(
    settings: Mapping[str, Any],
    updaters: Mapping[str, Updater] | None = None,
    torch_keys: Container[int | str] = (),
    invitation: str | None = None,
) -> _native.Config:
    """The environment's settings, overridden by those that are not None."""
    adapters = []
    for name, updater in (updaters or {}).items():
        if not isinstance(name, str) or name in ("assign", "add"):
            raise BadSetting(f'updaters: a name must be a str but "assign" or "add", not {name!r}')
        adapters.append((name, Adapter(updater, torch_keys)))
    texts = [(name, _text(value)) for name, value in settings.items() if value is not None]
    return _native.Config(texts, adapters, TorchStore(), invitation)


def _text(value: object) -> str:
    """What the setting's environment variable would hold."""
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    # A root is taken for a file only if it has a slash.
    return os.path.abspath(value) if isinstance(value, os.PathLike) else str(value)
