"""PyTorch's stores, which carry a job's address between its ranks, and PyTorch's process group."""

import functools
import importlib.util
import os
import socket
import sys
from datetime import timedelta
from typing import Any, NamedTuple

# How long a store has to accept a connection, and then to answer.
_CALL_SECONDS = 2
_ANSWER_TIMEOUT = timedelta(seconds=60)


class TorchStore:
    """The engine's rendezvous. It calls this only if it needs one, and no `root` is set.

    Without a `store`, it is the one at `MASTER_ADDR`. That may not be up yet, and until it is,
    `get` finds nothing and what was `set` is held back.
    """

    def __init__(self, store: Any = None, *, is_worker: bool = False) -> None:
        self._store = store
        self._is_first = is_worker and os.environ.get("RANK", "").strip() == "0"
        self._unsent: dict[str, str] = {}

    def set(self, key: str, value: str) -> None:
        self._unsent[key] = value
        self._send()

    def get(self, key: str) -> str | None:
        if not self._send() or not self._store.check([key]):
            return None
        return bytes(self._store.get(key)).decode(errors="replace")

    def _send(self) -> bool:
        """Send what is held back, and say whether the store is up."""
        if self._store is None:
            host, port = os.environ["MASTER_ADDR"].strip(), int(os.environ["MASTER_PORT"])
            agent_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            try:
                self._store = _connect(
                    os.getpid(), host, port, self._is_first and not agent_hosts_it
                )
            except (OSError, RuntimeError):
                # Nobody will bring the store up for rank 0.
                if self._is_first:
                    raise
                return False
        while self._unsent:
            self._store.set(*self._unsent.popitem())
        return True


class ProcessGroup(NamedTuple):
    """This process's place in PyTorch's default process group."""

    rank: int
    size: int
    host: str | None
    store: TorchStore


def launcher_store(is_worker: bool) -> TorchStore | None:
    """The store that torchrun's variables lead to, if PyTorch is there to reach it."""
    if "MASTER_ADDR" not in os.environ:
        return None
    has_torch = sys.modules.get("torch") or importlib.util.find_spec("torch")
    return TorchStore(is_worker=is_worker) if has_torch else None


def process_group() -> ProcessGroup | None:
    """The default process group, if it has other ranks."""
    dist = _distributed()
    if dist is None or dist.get_world_size() == 1:
        return None
    store = innermost = dist.distributed_c10d._get_default_store()
    while hasattr(innermost, "underlying_store"):
        innermost = innermost.underlying_store
    host = getattr(innermost, "host", None)
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), host, TorchStore(store))


def sign_of_siblings() -> str | None:
    """What shows that this process is one of several ranks, before they have a process group."""
    if _distributed():
        return None
    size = os.environ.get("WORLD_SIZE", "").strip()
    if "LOCAL_RANK" in os.environ and size.isdecimal() and int(size) > 1:
        return f"WORLD_SIZE is {size}, and RANK is not set"
    if multiprocessing := sys.modules.get("multiprocessing"):
        # torch.multiprocessing.spawn runs `_wrap(function, index, ...)`, and tells no child how
        # many there are. So the first cannot know; but it is stopped when another fails.
        process = multiprocessing.current_process()
        target = getattr(process, "_target", None)
        arguments: tuple[Any, ...] = getattr(process, "_args", ())
        spawned = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
        if spawned and len(arguments) > 1 and arguments[1]:
            return f"it is process {arguments[1]} of torch.multiprocessing.spawn"
    return None


def _distributed() -> Any:
    """`torch.distributed`, if it has a default process group. This never imports PyTorch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


@functools.cache
def _connect(pid: int, host: str, port: int, hosts_it: bool) -> Any:
    """Once a process, reach the store as `init_process_group` does, with which it is shared."""
    from torch.distributed import TCPStore

    def open_store(is_master: bool) -> Any:
        return TCPStore(
            host,
            port,
            is_master=is_master,
            timeout=_ANSWER_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
        )

    if hosts_it:
        try:
            return open_store(is_master=True)
        except RuntimeError:
            # The program may run the store itself.
            if not _is_listening(host, port):
                raise
    # PyTorch's client would wait for its server, deaf to Ctrl-C and to `start_timeout`.
    elif not _is_listening(host, port):
        raise ConnectionError(f"PyTorch's store does not answer at {host}:{port}")
    return open_store(is_master=False)


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CALL_SECONDS).close()
    except OSError:
        return False
    return True
