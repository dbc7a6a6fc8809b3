"""Runs real prefills on an engine and adds their KV to a recording."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import vllm

import kvfill
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.manifest import MAX_PROMPTS, PageFile
from kvfill.core.recording.mapping import map_file
from kvfill.core.recording.page_file import file_size, prompt_id, token_bytes
from kvfill.core.recording.reader import MappedPages
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.core.recording.rotary_fit import fit_rules, probe_length
from kvfill.core.recording.safetensors import read_header
from kvfill.core.vllm.identity import revision
from kvfill.core.vllm.own_engine import OwnEngineConnector
from kvfill.core.vllm.rotary_tables import rotary_spectra
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted, size_text


def record_prompts(
    engine: InProcessEngine,
    folder: RecordingFolder,
    prompts: Sequence[list[int]],
    on_progress: OnProgress,
) -> int:
    """Record those that are missing or damaged, and return how many that was."""
    identities, ranks = zip(*engine.on_connectors(OwnEngineConnector.describe_cache), strict=True)
    model = engine.config.model_config
    source = {"model": model.model, "revision": revision(model)}
    source |= {"vllm": vllm.__version__, "kvfill": kvfill.__version__}
    folder.begin(source, identities[0], list(ranks))

    wanted = {prompt_id(token_bytes(prompt)): prompt for prompt in prompts}
    missing = {}
    for key, prompt in wanted.items():
        damage = folder.damage(key) if key in folder else None
        if damage:
            on_progress(Progress(f"Recording a prompt again, because {damage}."))
        if damage or key not in folder:
            missing[key] = prompt
    if len(folder) + sum(key not in folder for key in missing) > MAX_PROMPTS:
        raise RecordingError(f"a recording holds at most {MAX_PROMPTS} prompts; use --count")

    size = sum(
        file_size(layers, len(prompt)) for prompt in missing.values() for layers in folder.ranks
    )
    plan = (
        f"{counted(len(missing), 'prompt')} to record, {len(wanted) - len(missing)} already there"
    )
    on_progress(Progress(f"{plan}. Expected size: {size_text(size)}."))
    folder.require_room(size, len(missing) * len(ranks))

    with _recording(engine):
        if folder.lacks_rotary_rules:
            on_progress(Progress("Finding each layer's rotary rule"))
            folder.set_rotary_rules(_rotary_rules(engine, folder))
        for done, (key, prompt) in enumerate(missing.items()):
            on_progress(Progress("Recording", done, len(missing)))
            folder.add(key, len(prompt), _prefill(engine, folder, prompt))
    on_progress(Progress("Recorded", len(missing), len(missing)))
    return len(missing)


@contextmanager
def _recording(engine: InProcessEngine) -> Iterator[None]:
    engine.connector.is_recording = True
    try:
        yield
    finally:
        engine.connector.is_recording = False


def _prefill(engine: InProcessEngine, folder: RecordingFolder, prompt: list[int]) -> list[PageFile]:
    """Each rank's file, which is left in the folder's staging area."""
    engine.on_connectors(OwnEngineConnector.begin_prompt, folder.staging, folder.ranks, prompt)
    # A recurrent state must stop before the last token. Forcing that token as the output
    # matters to draft layers, whose KV at a position depends on the next token.
    engine.run([prompt[:-1]], 1, allowed_token_ids=prompt[-1:])
    try:
        return engine.on_connectors(OwnEngineConnector.finish_prompt)
    except RecordingError as error:
        raise RecordingError(
            f"cannot record into {folder.folder}: {error}. "
            f"Its {len(folder)} finished prompts are kept"
        ) from error


def _rotary_rules(engine: InProcessEngine, folder: RecordingFolder) -> list[RotaryLayers]:
    length = min(probe_length(folder.ranks), engine.info.max_model_len)
    # An ordinary token: those at either end of a vocabulary are special, or never trained.
    files = _prefill(engine, folder, [engine.info.vocab_size // 8] * length)
    paths = [folder.staging / Path(file.path).name for file in files]
    probes = [MappedPages(map_file(path), read_header(path)) for path in paths]
    for path in paths:
        path.unlink()
    spectra = {tuple(one): one for found in engine.on_workers(rotary_spectra) for one in found}
    return fit_rules(probes, folder.ranks, length, list(spectra.values()))
