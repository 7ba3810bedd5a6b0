"""PyTorch's own store, which carries a job's address between the nodes of a torchrun job."""

import functools
import os
from typing import Any


class TorchStore:
    """The engine's rendezvous. It calls this only in such a job, and only if no `root` is set."""

    def set(self, key: str, value: str) -> None:
        _connect(os.getpid()).set(key, value)

    def get(self, key: str) -> str | None:
        store = _connect(os.getpid())
        return store.get(key).decode() if store.check([key]) else None


@functools.cache
def _connect(pid: int) -> Any:
    """Once a process, reach the store as `init_process_group` does, with which it is shared."""
    from torch.distributed import TCPStore

    agent_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=not agent_hosts_it and int(os.environ["RANK"]) == 0,
        wait_for_workers=False,
        multi_tenant=True,
    )
