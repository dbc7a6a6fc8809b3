"""Runs a job in a new Python process.

An engine sets environment variables, thread counts, CPU affinity and seeds, and does not give all
of its device memory back. Ending its process is the only way to undo all of that.
"""

import ctypes
import os
import signal
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar, cast

from kvfill.errors import EngineError, KVFillError, MissingVLLMError
from kvfill.measure.config import EngineConfig
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.process.engine_log import engine_log
from kvfill.measure.engines.process.signals import Terminated, raising_on_termination
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Result

ConfigType = TypeVar("ConfigType", bound=EngineConfig)
ResultType = TypeVar("ResultType", bound=Result)
# Not `multiprocessing`, which would run the caller's script again.
CHILD = f"import sys; from {__name__} import serve; serve(int(sys.argv[1]))"
SHUTDOWN_SECONDS = 60
PR_SET_PDEATHSIG = 1


def run_isolated(
    job: Callable[[ConfigType, OnProgress], ResultType], config: ConfigType, on_progress: OnProgress
) -> ResultType:
    """On a vLLM that kvfill is not tested on, any failure says so."""
    untested: list[str] = []

    def listen(progress: Progress) -> None:
        if progress.caveat and progress.caveat.kind == EngineKind.UNTESTED_VLLM.kind:
            untested.append(progress.message)
        on_progress(progress)

    try:
        return _run_in_child(job, config, listen)
    except KVFillError as error:
        if not untested or isinstance(error, MissingVLLMError):
            raise
        raise type(error)(f"{str(error).rstrip('.')}. {untested[0]}") from error


def _run_in_child(
    job: Callable[[ConfigType, OnProgress], ResultType], config: ConfigType, on_progress: OnProgress
) -> ResultType:
    ours, theirs = Pipe()
    with ours, nullcontext() if config.verbose else engine_log() as log:
        with theirs:
            child = _start_child(theirs, log)
        try:
            answer = _converse(ours, (job, config), on_progress)
        except BaseException:
            child.terminate()
            raise
        finally:
            _wait_for(child)
        if answer is None:
            code = child.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise EngineError(f"the engine's process {how}")
        if isinstance(answer, Exception):
            raise answer
        return cast(ResultType, answer)


def _start_child(pipe: Connection, log: int | None) -> subprocess.Popen[bytes]:
    os.set_inheritable(pipe.fileno(), True)
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", CHILD, str(pipe.fileno())],
        env=os.environ | {"PYTHONPATH": python_path, "PATH": _as_if_activated()},
        # A file may be a shell's pipe, as /dev/stdin or /dev/fd/63.
        close_fds=False,
        stdin=subprocess.DEVNULL if os.isatty(0) else None,
        stdout=log,
        stderr=log,
        process_group=0,  # Ctrl-C reaches only the caller, which then stops the child.
    )


def _as_if_activated() -> str:
    """Without the `ninja` that pip put beside Python, vLLM turns FlashInfer's kernels off."""
    folders, own = os.get_exec_path(), sysconfig.get_path("scripts")
    return os.pathsep.join(folders if own in folders else [own, *folders])


def _converse(child: Connection, request: object, on_progress: OnProgress) -> object:
    """The child's result or error, or None if it died. It waits while `on_progress` runs."""
    while True:
        try:
            child.send(request)
            message = child.recv()
        except (EOFError, ConnectionError):
            return None
        if not isinstance(message, Progress):
            return message
        on_progress(message)
        request = None


def _wait_for(child: subprocess.Popen[bytes]) -> None:
    try:
        with suppress(subprocess.TimeoutExpired):
            child.wait(SHUTDOWN_SECONDS)
    finally:
        child.kill()
        child.wait()


def serve(descriptor: int) -> None:
    """The child's side."""
    parent = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)  # if the caller is killed

    def on_progress(progress: Progress) -> None:
        parent.send(progress)
        parent.recv()

    with suppress(Terminated, EOFError, BrokenPipeError), raising_on_termination():
        job, config = parent.recv()
        try:
            parent.send(job(config, on_progress))
        except (KVFillError, OSError) as error:
            traceback.print_exc()
            parent.send(error)
        except MemoryError:
            parent.send(KVFillError("this machine ran out of memory: measure a smaller batch"))
