from kvfill.errors import KVFillError


class RecordingError(KVFillError):
    """A recording is damaged, does not suit this engine, or cannot be written."""


class RecordingChangedError(RecordingError):
    """A file is no longer what the engine checked when it started."""
