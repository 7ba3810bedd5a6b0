"""The types and the docstrings that the package ships."""

import inspect
import sys

import rowire
from jobs import REPOSITORY


def test_the_stubs_match_the_module(processes):
    config = REPOSITORY / "pyproject.toml"
    stubtest = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", config]
    processes.start(*stubtest, "rowire._native", MYPYPATH=REPOSITORY / "bindings/python").finish()


def test_everything_public_has_a_docstring():
    things = {name: getattr(rowire, name) for name in rowire.__all__}
    for owner in (rowire.Store, rowire.Table, rowire.Pending):
        members = inspect.getmembers(owner)
        things |= {f"{owner.__name__}.{name}": it for name, it in members if name[0] != "_"}
    assert [name for name, thing in things.items() if not thing.__doc__] == []
