"""kvfill's errors. They live here so that any layer can raise them without importing torch."""


class KVFillError(ValueError):
    """Something that the user can mend. The message names the cause."""


class StrategyError(KVFillError):
    """A strategy cannot be loaded, or broke its contract."""


class EngineError(KVFillError):
    """vLLM failed, for a cause that only its log may tell."""


class MissingVLLMError(KVFillError, ImportError):
    """vLLM is not installed, or lacks something that kvfill needs."""
