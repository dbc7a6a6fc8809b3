"""What a result was measured on."""

import os
import platform
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

import kvfill

SECRET_FLAG = re.compile(r"--(hf[-_]token|api[-_]key)")


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    if not torch.cuda.is_available():
        return cpu
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; {cpu}"


def provenance(model: str, engine_flags: list[str], vllm_config: Any) -> dict[str, Any]:
    import vllm

    return {
        "model": model,
        "engine_flags": shlex.join(without_secrets(engine_flags)),
        "dtype": str(vllm_config.model_config.dtype).removeprefix("torch."),
        "seed": vllm_config.model_config.seed,
        "hardware": hardware(),
        "kvfill": kvfill.__version__,
        "vllm": vllm.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def without_secrets(flags: list[str]) -> list[str]:
    """Results get shared."""
    shown = []
    for before, flag in zip(["", *flags], flags, strict=False):
        if SECRET_FLAG.fullmatch(before) and not flag.startswith("--"):
            flag = "REDACTED"
        elif SECRET_FLAG.match(flag) and "=" in flag:
            flag = flag.partition("=")[0] + "=REDACTED"
        shown.append(flag)
    return shown
