"""The columns that a sweep's points and a comparison's runs share."""

from typing import Protocol

from kvfill.measure.results.layout import Column


class Stepped(Protocol):
    @property
    def acceptance_length(self) -> float | None: ...
    @property
    def accepted_tokens(self) -> int | None: ...
    @property
    def drafted_tokens(self) -> int | None: ...
    @property
    def device_step_ms(self) -> float | None: ...


ACCEPTANCE = Column[Stepped](
    "accept length",
    "With speculation, the tokens that a request gains in a step.",
    lambda row: row.acceptance_length,
)
DRAFTS = Column[Stepped](
    "accepted / drafted",
    "Speculative tokens that were accepted, and that were proposed.",
    lambda r: None if r.drafted_tokens is None else f"{r.accepted_tokens}/{r.drafted_tokens}",
)
DEVICE_STEP = Column[Stepped](
    "device ms", "The median step by the GPU's own clock.", lambda row: row.device_step_ms
)
