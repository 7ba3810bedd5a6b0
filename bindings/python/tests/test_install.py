"""Installing into fresh environments. To be quick, they reuse what `ci/test python` compiled."""

import os
import shutil
import subprocess
import sys

import pytest

from jobs import DEADLINE, REPOSITORY, need, works

BUILD_DEADLINE = 900
CHECK = """
    from importlib.metadata import distribution
    from pathlib import Path

    package = Path(rowire.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
    assert [need[:5] for need in distribution("rowire").requires] == ["numpy"]
    assert "Tag: cp311-abi3-" in distribution("rowire").read_text("WHEEL")
    print(rowire.create("dist_sync").init(0, [7])[0])
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    need(
        shutil.which("cargo") and works("git", "-C", REPOSITORY, "status"), "cargo and a git clone"
    )
    copy = tmp_path_factory.mktemp("checkout")
    listed = git(REPOSITORY, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPOSITORY / name, copy / name)
    git(copy, "init")
    git(copy, "add", ".")
    git(
        copy, "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "All"
    )
    return copy


def git(folder, *args):
    return subprocess.check_output(["git", "-C", folder, *args], text=True, timeout=DEADLINE)


@pytest.mark.timeout(BUILD_DEADLINE + 2 * DEADLINE)
@pytest.mark.parametrize("source", ["{}", "git+file://{}"], ids=["folder", "git"])
def test_pip_installs_a_package_that_works(processes, tmp_path, checkout, source):
    programs = tmp_path / "venv/bin"
    processes.start(sys.executable, "-m", "venv", programs.parent).finish()
    build = {
        "CARGO_TARGET_DIR": REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target"),
        "MATURIN_PEP517_ARGS": "--profile unoptimized",
    }
    pip = processes.start(programs / "pip", "install", source.format(checkout), **build)
    pip.finish(deadline=BUILD_DEADLINE)
    assert processes.start(programs / "python", processes.script(CHECK)).finish() == "7"
    assert processes.start(programs / "rowire", "--version").finish().startswith("rowire ")
