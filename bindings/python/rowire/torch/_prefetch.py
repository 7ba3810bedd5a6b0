"""Pulls that were started ahead of their lookups."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from .._native import Pending
from .._table import Table

# Beyond this many the oldest is dropped, so that unused ones cannot pile up without steps.
_MOST = 16


@dataclass
class _Prefetch:
    ids: torch.Tensor
    rows: Pending[torch.Tensor]
    process: int
    has_missed_a_step: bool = False

    def serves(self, ids: torch.Tensor) -> bool:
        wanted = (os.getpid(), ids.device, ids.dtype)
        return (self.process, self.ids.device, self.ids.dtype) == wanted and self.ids.equal(ids)


class Prefetches:
    """They are matched by the values of their ids, oldest first, and each is used at most once."""

    def __init__(self) -> None:
        self._started: list[_Prefetch] = []

    def start(self, table: Table, ids: torch.Tensor) -> None:
        # Autograd could not use rows that were made in inference mode.
        with torch.inference_mode(False):
            ids = ids.clone()
            rows = table._connected().pull_async(table.key, ids=ids)
        self._started.append(_Prefetch(ids, rows, os.getpid()))
        del self._started[:-_MOST]

    def take(self, ids: torch.Tensor) -> torch.Tensor | None:
        """The rows of these ids, if they were prefetched."""
        for index, prefetch in enumerate(self._started):
            if prefetch.serves(ids):
                return self._started.pop(index).rows.wait()
        return None

    def age(self) -> None:
        """Note a step, and drop the rows that it would leave more than one step old."""
        self._started = [each for each in self._started if not each.has_missed_a_step]
        for prefetch in self._started:
            prefetch.has_missed_a_step = True

    def __reduce__(self) -> Any:
        """A copy or a pickle starts with none."""
        return Prefetches, ()
