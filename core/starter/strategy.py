"""The strategy `real`."""

from typing import ClassVar

from pydantic import Field

from kvfill.core.recording.manifest import MAX_PROMPTS
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.starter.openings import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES
from kvfill.plugins import Exact, Fidelity, ReplayStrategy, Request, Stitched, Strategy
from kvfill.plugins.discovery import REAL
from kvfill.plugins.replay import BankOptions


class Real(ReplayStrategy):
    """Writes real KV at any length, joined from short passages that the engine first writes."""

    name = REAL

    class Options(BankOptions):
        passages: int | None = Field(
            None,
            ge=1,
            le=MAX_PROMPTS,
            description=f"How many passages it writes. By default {STARTER_PASSAGES}, or with "
            "recurrent layers as many as `largest_batch` needs.",
        )
        passage_tokens: int = Field(STARTER_PASSAGE_TOKENS, ge=2, description="The length of each.")
        largest_batch: int | None = Field(
            None,
            ge=1,
            description="The requests that should end in different places. By default, "
            "`--max-num-seqs`.",
        )
        verify: ClassVar[bool] = False  # A starter is verified as it is found.

    options: Options  # type: ignore[assignment]

    def __init__(self, options: Options, starter: RecordingReader | None = None) -> None:
        """It can fill only once it has its `starter`."""
        Strategy.__init__(self, options)
        self.has_starter = starter is not None
        if starter:
            self.reader = starter

    def fidelities(self) -> set[Fidelity]:
        return {"exact", "stitched"}

    def choose(self, request: Request) -> Exact | Stitched:
        prefix = self.recorded_prefix(request)
        if prefix and prefix.tokens == request.fillable:
            return prefix
        return self.recorded_ending(request) or Stitched()
