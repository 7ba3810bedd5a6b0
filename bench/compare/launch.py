"""The first process in a job's namespace. It starts the members, and ends when one fails."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from .job import load


def main(folder: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("a job runs only in a network namespace that has nothing but loopback")
    job = load(folder)
    members = {}
    for role, count in job.roles.items():
        for rank in range(count):
            command = job.python.command(f"compare.contenders.{job.program}", folder, role, rank)
            process = subprocess.Popen(command, stdout=sys.stderr)
            members[process.pid] = f"{role} {rank}", process
    while members:
        pid, status = os.wait()
        name, _ = members.pop(pid)
        if status:  # Whoever made the namespace ends the others.
            sys.exit(f"{name} ended with status {os.waitstatus_to_exitcode(status)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
