"""Runs each engine in a process of its own, forked from one that has already imported vLLM."""

import itertools
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from kvfill.measure.engines.process import isolation

ROOT = Path(__file__).parents[2]
ENGINE_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Being set, it lets 0.35's ranks share a NUMA node.
    "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine would compile some small functions.
    "VLLM_HOST_IP": "127.0.0.1",
    "PYTHONPATH": str(ROOT),
}
RANK_FLAGS = (
    *("-tp", "-pp", "-dp"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
)
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def skip_without_enough_gpus(words):
    """On a CPU, and on the known clock, ranks need no device of their own."""
    words = [str(word) for word in words]
    ranks = math.prod(int(size) for flag, size in itertools.pairwise(words) if flag in RANK_FLAGS)
    if 0 < torch.cuda.device_count() < ranks and not any("known_clock" in each for each in words):
        pytest.skip(f"it needs {ranks} GPUs")


def in_process(function, *args, **kwargs):
    skip_without_enough_gpus(word for each in args if isinstance(each, list) for word in each)
    os.environ.update(ENGINE_ENVIRONMENT)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *args, **kwargs).result()


def kvfill(*arguments, before=None):
    """Run the command. `before` is called in its process first."""
    return in_process(_main, list(map(str, arguments)), before)


def kvfill_without(modules, folder, *arguments):
    """Run the command as a user does, with these modules hidden from it and from its child."""
    (hook := folder / "hidden").mkdir(exist_ok=True)
    (hook / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({modules})")
    command = [sys.executable, "-m", "kvfill", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(hook)}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def start_vllm(arguments, log, **environment):
    """Start the `vllm` command as the leader of a process group, with its output in a file."""
    skip_without_enough_gpus(arguments)
    os.environ.update(ENGINE_ENVIRONMENT)
    log.touch()
    process = CONTEXT.Process(target=_vllm, args=(list(map(str, arguments)), log, environment))
    process.start()
    return process


def _vllm(arguments, log, environment):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["vllm", *arguments]
    main()


class ForkedChild(multiprocessing.get_context("fork").Process):
    """A job's process, which has the command's imports and whatever a test has patched there."""

    returncode = property(lambda self: self.exitcode)
    wait = multiprocessing.Process.join

    def __init__(self, pipe, log):
        super().__init__()
        self._pipe, self._log = pipe, log
        self.start()

    def run(self):
        for descriptor in () if self._log is None else (1, 2):
            os.dup2(self._log, descriptor)
        isolation.serve(os.dup(self._pipe.fileno()))


def _main(arguments, before):
    from kvfill.cli.main import main
    from kvfill.measure.engines.http import launch

    isolation._start_child = ForkedChild
    launch.VLLM_COMMAND = "tests.support.forking_vllm"
    # A shell that starts the tests in the background hands down an ignored Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        if before:
            before()
        code = main(arguments)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        out.seek(0)
        err.seek(0)
        return Finished(code, out.read(), err.read())
