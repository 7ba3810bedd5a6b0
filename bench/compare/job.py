"""One run of one contender: its processes, and what its workers found."""

import json
import pickle
import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import Failure, namespace
from .interpreter import Interpreter
from .workloads import Workload

# Freed memory stays in the process. Otherwise the peers, which allocate every message anew, would
# spend much of each step on page faults.
_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
}


@dataclass(frozen=True)
class Job:
    python: Interpreter
    program: str
    """A module of `contenders`."""
    workload: Workload
    transport: str
    roles: Mapping[str, int]
    """How many processes have each role."""
    threads: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self) -> dict[str, float]:
        """Return the median seconds a step, under each name that the workers reported."""
        threads = {"OMP_NUM_THREADS": str(self.threads), "OPENBLAS_NUM_THREADS": "1"}
        environment = {**self.python.environment(), **_MALLOC, **threads, **self.variables}
        with tempfile.TemporaryDirectory(prefix="rowire-compare-") as folder:
            Path(folder, "job").write_bytes(pickle.dumps(self, protocol=5))
            try:
                namespace.run(self.python.command("compare.launch", folder), environment)
            except Failure as failure:
                raise Failure(f"{self.program}: {failure}") from None
            steps: dict[str, list[float]] = {}
            for rank in range(self.roles["worker"]):
                for name, seconds in json.loads(report(Path(folder), rank).read_text()).items():
                    steps.setdefault(name, []).extend(seconds)
        return {name: statistics.median(seconds) for name, seconds in steps.items()}


def load(folder: Path) -> Job:
    """The job that `run` left in this folder for its processes."""
    job: Job = pickle.loads((folder / "job").read_bytes())
    return job


def report(folder: Path, rank: int) -> Path:
    """Where a worker writes the seconds of its steps."""
    return folder / f"worker-{rank}.json"
