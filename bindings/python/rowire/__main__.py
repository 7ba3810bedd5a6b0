"""The `rowire` command, which is also `python -m rowire`."""

import signal
import sys

from . import _native


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    # Python's handler only sets a flag, at which the command never looks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With -P, a file in the working directory cannot stand in for a module in our children.
    return _native.run_command([sys.executable, "-P", "-m", "rowire"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
