"""What a measurement knows of its fill. It needs no torch, as a server's is only observed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvfill.core.recording.replay.index import PromptIndex
from kvfill.core.recording.replay.texts import Texts
from kvfill.measure.backend import EngineInfo
from kvfill.measure.config import REAL
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.inputs.workload import Workload

# Of the user's own prompts over a stitched past. docs/performance.md has what it gains.
USUAL_TAIL = 256


@dataclass(frozen=True)
class Fill:
    """A strategy of the connector that has been checked, or a real prefill."""

    name: str
    choice: StrategyChoice  # as the connector's `strategy` key takes it
    description: dict[str, Any]  # with every option spelled out
    may_prefill: bool = False
    is_synthetic: bool = False
    texts: Texts | None = None  # of the recording that it replays; `real` has them once it runs
    reason: str | None = None  # which was chosen and why, unless the user named it
    takes_tails: bool = True  # An earlier release's connector would ignore the request for one.

    @property
    def stitches(self) -> bool:
        return self.name == REAL or bool(self.texts and self.texts.stitching)

    def num_recorded(self, prompts: Iterable[Sequence[int]]) -> int:
        """How many of them it replays whole."""
        texts = self.texts
        if texts is None or self.name == REAL:
            return 0
        recorded = (
            (_bytes(texts.tokens(index)), can_cut) for index, can_cut in enumerate(texts.can_cut)
        )
        index = PromptIndex(recorded, 1)
        prefixes = ((index.longest_prefix(_bytes(prompt)), len(prompt)) for prompt in prompts)
        return sum(bool(found and found.tokens >= length - 1) for found, length in prefixes)

    def tail_for(self, prompts: Sequence[Sequence[int]] | None) -> int | None:
        """The user's own text is computed where the past would be only stitched."""
        can_gain = prompts and self.stitches and self.takes_tails
        return USUAL_TAIL if can_gain and not self.num_recorded(prompts or ()) else None

    def workload(
        self, info: EngineInfo, output_len: int, traffic: Mix | None = None, tail: int | None = None
    ) -> Workload:
        # A server finds by trial how long a real prefill keeps its requests apart.
        prefilled = (
            0 if info.head_start_tokens else info.max_model_len if self.may_prefill else tail or 0
        )
        return Workload(info, output_len, prefilled, self.texts, traffic, self.may_prefill)


def _bytes(tokens: ArrayLike) -> bytes:
    return np.asarray(tokens, "<i4").tobytes()
