"""A worker extension, by whose import a server's workers meet the machines that a test asks for."""

import itertools
import os
import time

from kvfill.core.recording.errors import RecordingError
from kvfill.core.vllm.recording_worker import RecordingWorker

open_store, finish, prompts = RecordingWorker.open_store, RecordingWorker.finish, itertools.count(1)


class Extension:
    pass


def opening(worker, key):
    if "CACHE_OF_EACH" in os.environ:
        os.environ["KVFILL_CACHE"] = f"{os.environ['CACHE_OF_EACH']}/rank{worker.rank}"
    open_store(worker, key)


def finishing(worker):
    number = str(next(prompts))
    if os.environ.get("FAILS_AT_PROMPT") == number:
        raise RecordingError("No space left on device")
    if os.environ.get("HANGS_AT_PROMPT") == number:
        time.sleep(600)
    return finish(worker)


RecordingWorker.open_store, RecordingWorker.finish = opening, finishing
