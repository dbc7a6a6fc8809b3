"""Finds this engine's starter in its workers' cache folders, or has the engine make one."""

import hashlib
import json
import time
from collections.abc import Sequence

from vllm import SamplingParams

from kvfill.core.recording.manifest import Manifest, PageFile, RankLayers, RecordedPrompt
from kvfill.core.recording.page_file import file_size, prompt_id, token_bytes
from kvfill.core.starter.openings import OPENINGS, STARTER_PASSAGES
from kvfill.core.starter.store import StarterReader, kept
from kvfill.core.starter.strategy import Real
from kvfill.core.vllm.own_requests import Task
from kvfill.core.vllm.passages import write_passages
from kvfill.core.vllm.recording_scheduler import RecordingScheduler
from kvfill.core.vllm.recording_worker import RecordingWorker
from kvfill.log import logger
from kvfill.text import counted

# Where a passage can end in one place only, a larger batch gets more of them, up to these.
MOST_PASSAGES, MOST_BYTES = 256, 4 << 30


def starter_of(recording: RecordingScheduler, options: Real.Options) -> Task[StarterReader]:
    """As the scheduler reads it. Each worker's `store` then holds that rank's files."""
    config, described = recording.config, recording.on_workers(RecordingWorker.describe)
    # A rank keeps its own copy of a replicated layer, since another's may be on another machine.
    ranks = [
        {name: layer.model_copy(update={"stored_in_rank": None}) for name, layer in layers.items()}
        for _, layers in described
    ]
    tokens = min(options.passage_tokens, config.model_config.max_model_len)
    batch = options.largest_batch or config.scheduler_config.max_num_seqs
    count = options.passages or _passages_for(batch, ranks, tokens)
    layers = [{name: layer.model_dump() for name, layer in rank.items()} for rank in ranks]
    facts = [described[0].identity, layers, count, tokens, OPENINGS, "by content"]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]
    recording.on_workers(lambda worker: worker.open_store(key))

    manifest = recording.on_workers(lambda worker: worker.store.manifest())[0]
    if manifest and _is_whole(recording, manifest):
        # Ranks that share experts step together, and another may have a starter to make.
        yield from recording.requests.generate("Starting", [([0], SamplingParams(max_tokens=1))])
    else:
        empty = Manifest(
            source=recording.source(), valid_for=described[0].identity, ranks=ranks, prompts=[]
        )
        manifest = yield from _made(recording, empty, count, tokens, stale=manifest)
    return _reader(recording, manifest)


def _made(
    recording: RecordingScheduler, empty: Manifest, count: int, tokens: int, stale: Manifest | None
) -> Task[Manifest]:
    began, ranks = time.monotonic(), empty.ranks
    size = (count + 1) * sum(file_size(layers, tokens) for layers in ranks)
    is_cached = all(recording.on_workers(lambda worker: worker.store.begin(size)))
    logger.info(
        "making real KV: the model writes %s of %d tokens, and requests wait until that is done.",
        counted(count, "passage"),
        tokens,
    )
    written = yield from write_passages(
        recording.requests, recording.config.model_config, range(count), tokens
    )
    passages = {prompt_id(token_bytes(passage)): passage for passage in written}
    rules = yield from recording.rotary_rules(None, ranks)
    staged: list[list[PageFile]] = []
    for passage in passages.values():
        staged.append((yield from recording.prefill(None, ranks, passage)))
    recording.on_workers(lambda worker: worker.store.keep([files[worker.rank] for files in staged]))
    prompts = [
        RecordedPrompt(id=name, tokens=tokens, files=list(map(kept, files)))
        for name, files in zip(passages, staged, strict=True)
    ]
    ours = Manifest.model_validate(dict(empty) | {"prompts": prompts, "rotary": rules})
    standing = recording.on_workers(lambda worker: worker.store.publish(ours, stale))[0]
    is_another = standing != ours and _is_whole(recording, standing)
    if is_another:
        recording.on_workers(lambda worker: worker.store.drop(ours, standing))
    kept_where = (
        "and is kept for the next start" if is_cached else "and the cache folder cannot keep it"
    )
    logger.info("real KV took %.1f s to make, %s.", time.monotonic() - began, kept_where)
    return standing if is_another else ours


def _is_whole(recording: RecordingScheduler, manifest: Manifest) -> bool:
    return all(recording.on_workers(lambda worker: worker.store.holds(manifest)))


def _reader(recording: RecordingScheduler, manifest: Manifest) -> StarterReader:
    def passages(worker: RecordingWorker) -> list[bytes]:
        reader = StarterReader(worker.store.folder, manifest)
        return [] if worker.rank else list(map(reader.tokens, manifest.prompts))

    folder = recording.on_workers(lambda worker: worker.store.folder)[0]
    logger.info("the starter is in %s", folder)
    return StarterReader(folder, manifest, recording.on_workers(passages)[0])


def _passages_for(batch: int, ranks: Sequence[RankLayers], tokens: int) -> int:
    can_cut = all(layer.can_cut(tokens) for rank in ranks for layer in rank.values())
    size = sum(file_size(layers, tokens) for layers in ranks)
    count = STARTER_PASSAGES
    while not can_cut and count < min(batch, MOST_PASSAGES) and 2 * count * size <= MOST_BYTES:
        count *= 2
    return count
