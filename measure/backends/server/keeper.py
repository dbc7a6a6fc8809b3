"""Runs a command, and ends all of its processes once this one's stdin closes.

That happens however the process at the pipe's other end dies, SIGKILL included. It runs as a
script, with only the standard library: `python keeper.py FOLDER COMMAND...` also removes FOLDER.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 15
PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> int:
    """Returns the command's exit code, when none of its processes is left."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Its orphans become ours.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-child.pid, 0)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    try:
        sys.exit(keep(sys.argv[2:]))
    finally:
        if select.select([sys.stdin], [], [], 0)[0]:  # Otherwise its owner still reads from it.
            shutil.rmtree(sys.argv[1], ignore_errors=True)
