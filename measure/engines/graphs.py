"""Which decode batches run in a CUDA graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvfill.measure.backend import Run
from kvfill.measure.engines.caveats import EngineKind
from kvfill.measure.engines.compat import graph_sizes
from kvfill.text import counted

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

# These draft only where they find a match, so a step's tokens cannot be told from its batch.
DRAFTING_BY_LOOKUP = ("ngram", "ngram_gpu", "suffix")


class GraphLimit(NamedTuple):
    """Of one worker. Its steps each have one data-parallel rank's and one stage's requests."""

    largest_batch: int  # with every request's drafts
    flag: str  # that raises it
    drafts_vary: bool


def graph_limit(config: VllmConfig) -> GraphLimit | None:
    """`config` is a worker's, which has settled its mode. None if it captures no graph."""
    compilation, speculation = config.compilation_config, config.speculative_config
    mode = compilation.cudagraph_mode
    if not (mode and compilation.cudagraph_capture_sizes):
        return None
    tokens_per_request = config.uniform_decode_query_len
    sizes = graph_sizes(config)
    # A decode batch that has no graph of its own kind takes one of those for mixed batches.
    largest = max(
        sizes.decode_requests if mode.separate_routine() else 0,
        sizes.mixed_tokens // tokens_per_request if mode.mixed_mode() else 0,
    )
    drafts_vary = speculation is not None and (
        speculation.method in DRAFTING_BY_LOOKUP
        or speculation.enable_adaptive_verification
        or speculation.uses_dynamic_speculative_decoding()
    )
    flag = sizes.decode_flag if mode.separate_routine() else sizes.mixed_flag
    return GraphLimit(largest, flag, bool(drafts_vary))


@dataclass(frozen=True)
class Graphs:
    """Of a whole deployment."""

    limits: Sequence[GraphLimit | None]  # of each worker
    parallel: ParallelConfig
    given_flag: str | None = None  # by which the user set their sizes; vLLM refuses a second one

    def mark(self, run: Run) -> None:
        """Sets `cuda_graph`, unless the engine has told it, and warns of too large a batch."""
        if not self.limits:
            return
        if None in self.limits:
            run.cuda_graph = bool(run.cuda_graph)
            return
        limit = min(filter(None, self.limits))
        shares = self.parallel.data_parallel_size * self.parallel.pipeline_parallel_size
        # Ranks agree on one size, so the fullest decides.
        fits = math.ceil(len(run.token_ids) / shares) <= limit.largest_batch
        if run.cuda_graph is None and not limit.drafts_vary:
            run.cuda_graph = fits
        if fits or run.cuda_graph:
            return
        largest = counted(limit.largest_batch, "request")
        if limit.drafts_vary:
            largest += " with all their drafts"
        if shares > 1:
            largest += f" for each rank or stage, so {limit.largest_batch * shares} in all"
        flag = self.given_flag or limit.flag
        run.caveats.append(EngineKind.PAST_CUDA_GRAPHS(largest=largest, flag=flag))
