"""Whether a recording holds the prompts that are to be replayed from it."""

from collections.abc import Sequence

from kvfill.core.recording.page_file import token_bytes
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.index import PromptIndex
from kvfill.measure.fills.caveats import FillKind


def warn_of_unrecorded(prompts: Sequence[list[int]], recording: RecordingReader) -> None:
    manifest = recording.manifest
    index = PromptIndex(((recording.tokens(p), manifest.can_cut(p)) for p in manifest.prompts), 1)
    prefixes = ((index.longest_prefix(token_bytes(prompt)), len(prompt)) for prompt in prompts)
    if lacking := sum(not found or found.tokens < length - 1 for found, length in prefixes):
        FillKind.NOT_RECORDED.warn(folder=recording.folder, lacking=lacking, total=len(prompts))
