"""The strategy and the prompts for stitching a recording."""

from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.stitching import DEFAULT_BANK_MIB, Stitching
from kvfill.core.recording.replay.texts import Texts
from kvfill.measure.inputs.passages import stitched_prompts


def stitching_of(folder):
    return {"name": "replay", "path": str(folder), "on_miss": "stitch", "max_computed_tokens": 0}


def passages_of(folder, lengths, bank_mib=DEFAULT_BANK_MIB):
    reader = RecordingReader(folder)
    return list(
        stitched_prompts(Texts.of(reader, Stitching.of(reader.manifest, bank_mib)), lengths, [0])
    )
