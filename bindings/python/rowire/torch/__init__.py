"""Rowire for PyTorch: an embedding whose rows live in a table, and an optimizer for it.

Importing this imports PyTorch, which `import rowire` never does.
"""

from ._embedding import Embedding
from ._optimizer import Optimizer

__all__ = ["Embedding", "Optimizer"]

# Tracebacks, help() and pickles use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
