"""A job with no engine, for the process that `kvfill.measure` starts."""

import os
import shutil
import signal
import time

from kvfill.errors import EngineError, KVFillError
from kvfill.measure import Progress, RecordResult
from kvfill.measure.engines.caveats import EngineKind


def job(config, on_progress):
    """Does what its model's name says."""
    print("noise from the engine", flush=True)
    on_progress(Progress(str(os.getpid())))
    if config.engine_flags:
        notice = "vLLM 9.1 is newer than any that was tested."
        on_progress(Progress(notice, caveat=EngineKind.UNTESTED_VLLM(notice=notice)))
    if config.model == "looks for ninja":
        on_progress(Progress(str(shutil.which("ninja"))))
    if config.model == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if config.model == "refuses":
        raise KVFillError("a bad config")
    if config.model == "fails":
        raise EngineError("the engine failed")
    if config.model == "hangs":
        time.sleep(600)
    return RecordResult(recorded=1, total=2)
