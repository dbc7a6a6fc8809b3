"""Writes a file whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path

DRAFT_PREFIX = ".unfinished-"


def replace_file(path: Path, data: bytes) -> None:
    """A reader finds the old content or the new, whenever this process or the disk gives out."""
    draft = path.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
