"""What a measurement knows of its fill. It needs no torch, as a server's is only observed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvfill.measure.backend import EngineInfo
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.inputs.lengths import Mix
from kvfill.measure.inputs.workload import Workload

if TYPE_CHECKING:
    from kvfill.core.recording.reader import RecordingReader


@dataclass(frozen=True)
class Fill:
    """A strategy of the connector that has been checked, or a real prefill."""

    name: str
    choice: StrategyChoice  # as the connector's `strategy` key takes it
    description: dict[str, Any]  # with every option spelled out
    may_prefill: bool = False
    is_synthetic: bool = False
    recording: RecordingReader | None = None  # the one that it replays
    stitched_bank_mib: int | None = None  # None unless it stitches that
    reason: str | None = None  # which was chosen and why, unless the user named it

    @property
    def stitches(self) -> bool:
        return self.stitched_bank_mib is not None

    @property
    def follows_the_prompt(self) -> bool:
        """Whether a prompt's own tokens can decide its KV."""
        return self.may_prefill or self.recording is not None

    def workload(self, info: EngineInfo, output_len: int, traffic: Mix | None = None) -> Workload:
        # A server finds by trial how long a real prefill keeps its requests apart.
        staggered = self.may_prefill and not info.head_start_tokens
        bank_mib = self.stitched_bank_mib
        return Workload(info, output_len, staggered, self.recording, traffic, bank_mib)
