"""Runs a command, and ends all of its processes once this one's stdin closes.

That happens however the process at the pipe's other end dies, SIGKILL included. It runs as a
script, with only the standard library: `python keeper.py FOLDER COMMAND...` also removes FOLDER.
"""

import ctypes
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 15
# For Python's resource tracker, which frees vLLM's shared memory once the others have gone.
LINGER_SECONDS = 2
PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> int:
    """Returns the command's exit code, when none of its processes is left."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Its orphans become ours.
    told_to_stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: told_to_stop.append(number))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    while child.poll() is None and not told_to_stop and not _is_abandoned(within_seconds=0.1):
        pass
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    if child.returncode is not None:
        _reap(child.pid, LINGER_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    _reap(child.pid, math.inf)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _reap(group: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-group, os.WNOHANG)[0]:
                time.sleep(0.02)


def _is_abandoned(within_seconds: float = 0) -> bool:
    return bool(select.select([sys.stdin], [], [], within_seconds)[0])


if __name__ == "__main__":
    code = keep(sys.argv[2:])
    if _is_abandoned():  # Otherwise its owner still reads from it.
        shutil.rmtree(sys.argv[1], ignore_errors=True)
    sys.exit(code)
