"""Has the model write short passages, and keeps their recording in the user's cache folder."""

import fcntl
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.manifest import FILE_NAME, RankLayers
from kvfill.core.recording.page_file import file_size
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.vllm.own_engine import OwnEngineConnector
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.fills.choice import RealOptions
from kvfill.measure.fills.config import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES
from kvfill.measure.fills.openings import OPENINGS
from kvfill.measure.fills.record import record_prompts
from kvfill.measure.progress import OnProgress, Progress
from kvfill.plugins.discovery import PREFILL
from kvfill.text import counted

# Where a passage can end in one place only, a larger batch gets more of them, up to these.
MOST_PASSAGES, MOST_BYTES = 256, 4 << 30
# For a model that has no tokenizer, and so opens each passage with seeded tokens.
OPENING_TOKENS = 8


def write_passages(
    engine: InProcessEngine,
    flags: EngineFlags,
    numbers: range,
    tokens: int,
    on_progress: OnProgress,
) -> list[list[int]]:
    """Each number has its own opening and seed."""
    if not numbers:
        return []
    tokens = min(tokens, engine.info.max_model_len)
    openings = [_opening(engine, flags, number)[: max(1, tokens // 2)] for number in numbers]
    on_progress(
        Progress(f"The model writes {counted(len(numbers), 'passage')} of {tokens} tokens.")
    )
    engine.set_strategy(PREFILL)
    return engine.continue_texts(openings, tokens, seeds=numbers, on_progress=on_progress)


def cached_starter(
    engine: InProcessEngine,
    flags: EngineFlags,
    options: RealOptions,
    largest_batch: int,
    on_progress: OnProgress,
) -> Path:
    """The folder of this engine's starter recording, which is made if it is missing or damaged."""
    identities, ranks = zip(*engine.on_connectors(OwnEngineConnector.describe_cache), strict=True)
    tokens = min(options.passage_tokens or STARTER_PASSAGE_TOKENS, engine.info.max_model_len)
    count = options.passages or _passages_for(largest_batch, ranks, tokens)
    layers = [{name: layer.model_dump() for name, layer in rank.items()} for rank in ranks]
    described = json.dumps([identities[0], layers, count, tokens, OPENINGS], sort_keys=True)
    folder = starters_folder() / hashlib.sha256(described.encode()).hexdigest()[:24]
    if is_whole(folder):  # It takes no lock, since the cache may be read-only.
        return folder
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another job may be making the same one.
        if not is_whole(folder):
            on_progress(Progress(f"Making real KV for this engine, once, in {folder}"))
            # Under another name until it is finished, so that a run which is cut short leaves none.
            draft = folder.with_suffix(".unfinished")
            for stale in (folder, draft):
                shutil.rmtree(stale, ignore_errors=True)
            with RecordingFolder(draft) as recording:
                passages = write_passages(engine, flags, range(count), tokens, on_progress)
                record_prompts(engine, recording, passages, on_progress)
            draft.rename(folder)
    return folder


def starters_folder() -> Path:
    folder = Path(os.environ.get("KVFILL_CACHE") or user_cache_path("kvfill")) / "starters"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_whole(folder: Path, least_prompts: int = 0) -> bool:
    if not (folder / FILE_NAME).exists():
        return False
    try:
        recording = RecordingReader(folder)
        for rank in range(len(recording.manifest.ranks)):
            recording.open_rank(rank, verify=True)
    except RecordingError:
        return False
    return len(recording.manifest.prompts) >= least_prompts


def _passages_for(batch: int, ranks: tuple[RankLayers, ...], tokens: int) -> int:
    can_cut = all(layer.can_cut(tokens) for rank in ranks for layer in rank.values())
    size = sum(file_size(layers, tokens) for layers in ranks)
    count = STARTER_PASSAGES
    while not can_cut and count < min(batch, MOST_PASSAGES) and 2 * count * size <= MOST_BYTES:
        count *= 2
    return count


def _opening(engine: InProcessEngine, flags: EngineFlags, number: int) -> list[int]:
    if engine.config.model_config.skip_tokenizer_init:
        generator = np.random.default_rng(number)
        return list(generator.integers(engine.info.vocab_size, size=OPENING_TOKENS).tolist())
    return list(flags.tokenizer.encode(OPENINGS[number % len(OPENINGS)]))
