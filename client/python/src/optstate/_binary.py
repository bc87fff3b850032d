"""The Go binary that the wheel carries."""

import os
import signal
import sys

PATH = os.path.join(os.path.dirname(__file__), "bin", "optstate")


def main() -> None:
    """The `optstate` command."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the binary would inherit that.
    os.execv(PATH, ["optstate", *sys.argv[1:]])
