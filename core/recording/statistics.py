"""Statistics of the values in a recording, from a bounded sample of each layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import StoredLayer
from kvfill.core.recording.reader import RecordingReader

SAMPLED_PROMPTS = 8
SAMPLED_BYTES_PER_PROMPT = 1 << 20


def layer_statistics(recording: RecordingReader, rank: int) -> dict[str, dict[str, Any] | None]:
    """None for a layer whose packed format cannot be read."""
    prompts = _spread(recording.manifest.prompts, SAMPLED_PROMPTS)
    holders = {
        name: recording.manifest.holder_of(rank, name) for name in recording.manifest.ranks[rank]
    }
    opened = {
        holder: [
            (prompt.tokens, recording.open(prompt, holder, verify=False)) for prompt in prompts
        ]
        for holder in set(holders.values())
    }
    statistics: dict[str, dict[str, Any] | None] = {}
    for name, layer in recording.manifest.ranks[rank].items():
        files = opened[holders[name]]
        if layer.format == "opaque" or not files:
            statistics[name] = None
            continue
        try:
            values = torch.cat([_sample(layer, file.pages(name), tokens) for tokens, file in files])
        except (RuntimeError, AttributeError, TypeError, ValueError):
            raise RecordingError(
                f"the manifest's format for {name} does not fit its pages"
            ) from None
        finite = values[values.isfinite()].double()
        statistics[name] = {"sampled": len(values), "non_finite": len(values) - len(finite)} | {
            measure: float(getattr(finite, measure)()) if len(finite) > 1 else None
            for measure in ("mean", "std", "min", "max")
        }
    return statistics


def _sample(layer: StoredLayer, pages: torch.Tensor, prompt_tokens: int) -> torch.Tensor:
    # The zeros after a prompt's end are not its values.
    whole = (prompt_tokens - 1) / layer.tokens_per_page if layer.tokens_per_page else 1
    whole -= layer.stored_pages(prompt_tokens).start
    wanted = max(1, SAMPLED_BYTES_PER_PROMPT // pages[0].numel())
    chosen = pages[list(_spread(range(max(1, int(whole))), wanted))]
    values = layer.decode(chosen)
    return values[:, : math.ceil(min(whole, 1) * values.shape[1])].flatten()


def _spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: max(1, -(-len(items) // most))]
