"""Runs real prefills on an engine and adds their KV to a recording."""

from collections.abc import Sequence

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.manifest import MAX_PROMPTS
from kvfill.core.recording.page_file import file_size, prompt_id, token_bytes
from kvfill.core.vllm.recording_worker import RecordingWorker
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
    recording = engine.connector.recording
    identities, ranks = zip(*recording.on_workers(RecordingWorker.describe), strict=True)
    folder.begin(recording.source(), identities[0], list(ranks))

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

    if folder.lacks_rotary_rules:
        on_progress(Progress("Finding each layer's rotary rule"))
        folder.set_rotary_rules(
            engine.loop.run_own(recording.rotary_rules(folder.staging, folder.ranks))
        )
    for done, (key, prompt) in enumerate(missing.items()):
        on_progress(Progress("Recording", done, len(missing)))
        try:
            files = engine.loop.run_own(recording.prefill(folder.staging, folder.ranks, prompt))
        except RecordingError as error:
            raise RecordingError(
                f"cannot record into {folder.folder}: {error}. "
                f"Its {len(folder)} finished prompts are kept"
            ) from error
        folder.add(key, len(prompt), files)
    on_progress(Progress("Recorded", len(missing), len(missing)))
    return len(missing)
