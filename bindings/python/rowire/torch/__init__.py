"""Rowire for PyTorch: an embedding whose rows live in a table, its optimizer, and a DDP hook.

Importing this imports PyTorch, which `import rowire` never does.
"""

from ._ddp import HookState, allreduce_hook
from ._embedding import Embedding
from ._optimizer import Optimizer

__all__ = ["Embedding", "HookState", "Optimizer", "allreduce_hook"]

# Tracebacks, help() and pickles use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
