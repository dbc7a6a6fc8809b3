"""Where vLLM's own output goes when it is not shown."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from kvfill.errors import EngineError


@contextmanager
def engine_log() -> Iterator[int]:
    """A file's descriptor. The file is kept only if the engine fails, and the error names it."""
    descriptor, path = tempfile.mkstemp(prefix="kvfill-", suffix=".log")
    keep = False
    try:
        yield descriptor
    except EngineError as error:
        keep = True
        raise EngineError(f"{error} (vLLM's log is in {path})") from error
    finally:
        os.close(descriptor)
        if not keep:
            os.unlink(path)
