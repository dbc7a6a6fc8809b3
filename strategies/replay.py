from typing import Literal

from pydantic import Field

from kvfill.plugins import (
    Exact,
    Fidelity,
    ReplayStrategy,
    Request,
    Stitched,
    Strategy,
    Tiled,
    hookimpl,
)

FIDELITY_OF_A_MISS: dict[str, list[Fidelity]] = {
    "tile": ["tiled"],
    "stitch": ["stitched"],
    "prefill": [],
}


class Replay(ReplayStrategy):
    """Writes real KV from a folder that `kvfill record` made."""

    name = "replay"

    class Options(ReplayStrategy.Options):
        on_miss: Literal["tile", "stitch", "prefill"] = Field(
            "stitch",
            description="For a prompt that was not recorded: repeat a recorded one's pages, stitch "
            "recorded ones into a context of its length, or let the engine compute it.",
        )
        max_computed_tokens: int = Field(
            2048,
            ge=0,
            description="The most tokens that the engine computes after a recorded prefix, "
            "where the prompt would otherwise be tiled or stitched.",
        )

    options: Options

    def fidelities(self) -> set[Fidelity]:
        return {"exact", *FIDELITY_OF_A_MISS[self.options.on_miss]}

    def choose(self, request: Request) -> Exact | Tiled | Stitched | None:
        prefix, ending = self.recorded_prefix(request), self.recorded_ending(request)
        if self.options.on_miss == "prefill":
            return prefix
        if prefix:
            rest = len(request.prompt) - 1 - prefix.tokens
            one_more_turn = rest < prefix.tokens and rest <= self.options.max_computed_tokens
            # What it has generated since is recomputed too, so that the output stays exact.
            if not rest or (one_more_turn and not ending):
                return prefix
        return (ending or Stitched()) if self.options.on_miss == "stitch" else Tiled()


@hookimpl
def kvfill_strategies() -> list[type[Strategy]]:
    return [Replay]
