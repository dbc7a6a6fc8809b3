"""The columns of a sweep: each one's heading, meaning and format."""

from typing import TypeAlias

from kvfill.measure.results.columns import ACCEPTANCE, DEVICE_STEP, DRAFTS
from kvfill.measure.results.layout import Column, Table, share, table_of, with_interval
from kvfill.measure.sweep.result import BenchResult, Point

Of: TypeAlias = Column[Point]


def _marked(text: object, has_caveat: object) -> str:
    return f"{text}*" if has_caveat else str(text)


CONTEXT = Of(
    "context",
    "Tokens in each prompt, or the mix that they were drawn from.",
    lambda point: _marked(point.mix or point.context, point.requested_context),
)
BATCH = Of(
    "batch",
    "Requests that decode together, over all data-parallel ranks: the users.",
    lambda point: _marked(point.batch, point.prefilled_tokens or point.preemptions),
)
TPOT = Of(
    "TPOT ms",
    "Time per output token for one user, with its 95% interval: the median, or with speculation "
    "the mean.",
    lambda p: _marked(with_interval(p.tpot_ms, p.tpot_ms_low, p.tpot_ms_high), p.noisy),
)
RATE = Of("tok/s", "Output tokens over time, of the whole batch.", lambda point: point.tokens_per_s)
USER_RATE = Of(
    "tok/s user",
    "Output tokens a second that one user sees.",
    lambda point: point.tokens_per_s_per_user,
)
ENGINE_STEP = Of(
    "engine step ms",
    "The mean step by the server's own clock, before its front end.",
    lambda point: point.engine_step_ms,
)
MEAN = Of("mean TPOT", "All timed steps over all their tokens, in ms.", lambda point: point.mean_ms)
CACHE = Of(
    "cache used",
    "The share of the KV cache that the batch holds.",
    lambda point: share(point.cache_usage),
)
KV = Of(
    "KV",
    "What the cache held: synthetic values, a recording's (exact, stitched or tiled), or a real "
    "prefill's.",
    lambda point: point.fidelity or "prefill",
)
STEPS: list[Of] = [
    MEAN,
    Of("step p50", "The median time of a decode step, in ms.", lambda p: p.step_ms_median),
    Of("step p90", "The time that 90% of the steps stay under, in ms.", lambda p: p.step_ms_p90),
    Of("step p99", "The time that 99% of the steps stay under, in ms.", lambda p: p.step_ms_p99),
    DEVICE_STEP,
    Of(
        "CUDA graph",
        "Whether the steps ran in a CUDA graph. Without one, they wait for the host.",
        lambda point: {True: "yes", False: "no", None: None}[point.cuda_graph],
    ),
    Of("W", "The power that one GPU drew while the batch decoded.", lambda p: p.power_w),
    Of("MHz", "That GPU's clock, which falls at its power limit.", lambda p: p.clock_mhz),
    DRAFTS,
    Of(
        "admit ms",
        "From sending the batch until every request has its first token.",
        lambda point: point.admission_ms,
    ),
    Of("fill ms", "The part of that which was spent writing the KV cache.", lambda p: p.fill_ms),
]


def main_table(result: BenchResult) -> Table:
    devices, percentile = result.provenance.devices or 1, result.provenance.percentile or 0
    tail = Of(
        f"p{percentile:g} ms",
        f"The time for a token that {percentile:g}% of the steps stay under, with its interval.",
        lambda point: (
            point.percentile_ms
            and with_interval(
                point.percentile_ms, point.percentile_ms_low, point.percentile_ms_high
            )
        ),
    )
    device_rate = Of(
        "tok/s device",
        "Output tokens a second, over the number of devices.",
        lambda point: point.tokens_per_s_per_device,
    )
    rates: list[Column[Point]] = [RATE, device_rate if devices > 1 else USER_RATE]
    columns: list[Column[Point]] = [
        CONTEXT,
        BATCH,
        TPOT,
        tail,
        ENGINE_STEP,
        *rates,
        ACCEPTANCE,
        CACHE,
        KV,
    ]
    return table_of(columns, result.points, text_columns=0)


def steps_table(result: BenchResult) -> Table:
    """What only the page has room for."""
    return table_of([CONTEXT, BATCH, *STEPS], result.points, text_columns=0)
