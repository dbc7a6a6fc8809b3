"""How a batch is spread over a server's data-parallel ranks, and whether it fits them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvfill.measure.engines.http.metrics import Metrics


def spread(lengths: Sequence[int], num_ranks: int) -> list[int]:
    """Each request's rank. Ranks get equal numbers of requests, and nearly equal tokens."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    ranks, loads = [0] * len(lengths), [0] * num_ranks
    for first in range(0, len(lengths), num_ranks):
        lightest_first = sorted(range(num_ranks), key=loads.__getitem__)
        for index, rank in zip(
            longest_first[first : first + num_ranks], lightest_first, strict=False
        ):
            ranks[index] = rank
            loads[rank] += lengths[index]
    return ranks


def lengths_by_rank(lengths: Sequence[int], num_ranks: int) -> list[list[int]]:
    by_rank: list[list[int]] = [[] for _ in range(num_ranks)]
    for length, rank in zip(lengths, spread(lengths, num_ranks), strict=True):
        by_rank[rank].append(length)
    return by_rank


@dataclass(frozen=True)
class RankLimits:
    """What one rank is known not to exceed. A server may still admit less, which a trial shows."""

    num_blocks: int | None = None  # None unless each token takes one slot of one block
    block_size: int = 1
    requests: Mapping[str, int] = field(default_factory=dict)  # by the flag that sets it

    @classmethod
    def of(cls, metrics: Metrics, max_model_len: int) -> "RankLimits":
        config = metrics.cache_config
        try:
            num_blocks = int(config["num_gpu_blocks"]) // metrics.num_ranks  # vLLM adds them up.
            block_size, tokens = int(config["block_size"]), int(config["kv_cache_size_tokens"])
        except (KeyError, ValueError):
            return cls()
        # vLLM counts the tokens of full-length requests. Windows and states would change that.
        if_uniform = num_blocks / math.ceil(max_model_len / block_size) * max_model_len
        is_uniform = math.isclose(tokens, if_uniform, rel_tol=0.01)
        return cls(num_blocks - 1, block_size) if is_uniform else cls()  # less the null block

    def exceeded(self, lengths: Sequence[int], output_len: int) -> str | None:
        for flag, most in self.requests.items():
            if len(lengths) > most:
                return flag
        # The last token gets no slot.
        blocks = sum(math.ceil((length + output_len - 1) / self.block_size) for length in lengths)
        return "the KV cache" if self.num_blocks is not None and blocks > self.num_blocks else None
