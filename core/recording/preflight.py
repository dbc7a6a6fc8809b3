"""What can be found wrong with a recording before an engine starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvfill.core.recording.checkpoint import fingerprint, read_config, what_affects_kv
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import RANK_FACTORS
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.suitability import advice

# vLLM's other names for a dtype.
DTYPES = {"half": "float16", "float": "float32"}


def preflight(recording: RecordingReader, engine_args: Mapping[str, Any]) -> None:
    """`engine_args` are a server's. A missing one proves nothing: a flag can still set it."""
    manifest = recording.manifest
    for rank in range(len(manifest.ranks)):
        for _ in recording.open_each(rank, verify=False):
            pass
    identity = _identity(engine_args)
    differences = manifest.identity_differences(identity)
    # A manager block is a whole number of kernel blocks. Sliding windows and states can have
    # other sizes than --block-size, so only a model with one size is judged.
    sizes = {name: page.kernel_block_size for rank in manifest.ranks for name, page in rank.items()}
    block_size, recorded = engine_args.get("block_size", 0), next(iter(sizes.values()), None)
    is_judged = len(set(sizes.values())) == 1 and isinstance(block_size, int) and block_size > 0
    if recorded and is_judged and block_size % recorded:
        differences.append(f"its pages of {recorded} tokens do not fit blocks of {block_size}")
        sizes = dict.fromkeys(sizes, block_size)
    if differences:
        raise RecordingError(
            f"the recording in {recording.folder} does not suit this config: "
            f"{'; '.join(differences[:6])}{advice(recording, identity, sizes)}"
        )


def _identity(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    sizes = *RANK_FACTORS, "decode_context_parallel_size"
    given = (key for key in sizes if str(engine_args.get(key)).isdecimal())
    known: dict[str, Any] = {key: int(engine_args[key]) for key in given}
    if (dtype := str(engine_args.get("dtype", "auto"))) != "auto":
        known["dtype"] = DTYPES.get(dtype, dtype)
    folder = Path(str(engine_args.get("model")))
    if "model" in engine_args and folder.is_dir():
        if engine_args.get("load_format") != "dummy" and (weights := fingerprint(folder)):
            known["model_weights"], known["model_weights_throughout"] = weights
        if not engine_args.keys() & {"hf_overrides", "hf_config_path"}:
            known["model_config"] = what_affects_kv(read_config(folder))
    return known
