"""Measure what Python adds to a one-key call: the same call from Python and from Rust, in turns.

The store is local, so no other thread adds noise, and the table has 64 floats. Each figure is the
best of several batches. Install a release build first, with `pip install .`.
"""

import importlib.util
import json
import subprocess
import timeit
from pathlib import Path
from typing import Any

import numpy as np

import rowire

BATCHES = 100
BATCH = 2_000
# Each statement, and the call of examples/one_key.rs that does the same work.
CALLS = {
    "kv.push('x', value)": "push",
    "kv.pull('x', out=out)": "pull",
    "kv.pull('x')": "pull",
    "kv.pushpull('x', value, out=out)": "pushpull",
    "kv.push('x', value, ids=ids)": "push_rows",
    "kv.pull('x', ids=ids, out=out)": "pull_rows",
    "table[ids]": "pull_rows",
    "table[ids] = value": "write_rows",
}


def build_rust_side() -> str:
    """Return the path of the program."""
    command = ["cargo", "build", "--release", "--example=one_key", "--message-format=json"]
    messages = subprocess.check_output(command, cwd=Path(__file__).parent).splitlines()
    return next(filter(None, (json.loads(message).get("executable") for message in messages)))


def libraries() -> dict[str, dict[str, Any]]:
    """Return the statements' tensors, as NumPy's and, if it is installed, as PyTorch's."""
    value, out = np.ones((8, 8), np.float32), np.empty((8, 8), np.float32)
    tensors = {"NumPy": {"value": value, "out": out, "ids": np.arange(7, -1, -1)}}
    if importlib.util.find_spec("torch"):
        import torch

        tensors["PyTorch"] = {name: torch.tensor(it) for name, it in tensors["NumPy"].items()}
    return tensors


def main() -> None:
    program, tensors = build_rust_side(), libraries()
    kv = rowire.create("local")
    handles = {"kv": kv, "table": kv.init("x", shape=(8, 8))}
    print(f"{'microseconds a call':34}{'Rust':>6}", *(f"{name + ' adds':>14}" for name in tensors))
    for statement, call in CALLS.items():
        timers = [timeit.Timer(statement, globals=handles | it) for it in tensors.values()]
        turns = []
        for _ in range(BATCHES):
            in_rust = float(subprocess.check_output([program, call, str(BATCH)]))
            turns.append([in_rust, *(timer.timeit(BATCH) / BATCH for timer in timers)])
        rust, *python = np.min(turns, axis=0) * 1e6
        print(f"{statement:34}{rust:6.2f}", *(f"{total - rust:14.2f}" for total in python))


if __name__ == "__main__":
    main()
