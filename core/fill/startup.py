"""What is decided and said once, at start-up."""

from collections import Counter
from collections.abc import Sequence

from kvfill.core.cache.resolver import CacheLayer, Group, ResolvedGroup, formats_overlay
from kvfill.core.config import FillConfig
from kvfill.core.fill.banks import TIED_SCORES
from kvfill.log import FOR_SERVERS, logger
from kvfill.plugins import RawStrategy, ReplayStrategy, Strategy

HEADINGS = ("group", "kind", "layers", "block", "kernel block", "dtype", "writes")


def filled_at_startup(config: FillConfig, groups: Sequence[Group]) -> list[Group]:
    if not (config.startup_fill and config.strategy.writes):
        return []
    return [group for group in groups if group.keeps_startup_fill and not group.skipped]


def filled_for_each_request(config: FillConfig, groups: Sequence[Group]) -> list[Group]:
    if not config.strategy.writes:
        return []
    groups = [group for group in groups if not group.skipped]
    once = filled_at_startup(config, groups)
    # Groups take blocks from one pool, so a state's block may since have held attention pages.
    mixed = len({group.kind == "state" for group in groups}) > 1
    return [group for group in groups if group not in once or (mixed and group.kind == "state")]


def warn_of_config(strategy: Strategy, prefix_caching: bool) -> None:
    fidelities = strategy.fidelities()
    if "synthetic" in fidelities:
        logger.warning(
            "OUTPUTS ARE NOT MEANINGFUL. Prefill is skipped and strategy %r stands in for it: "
            "use this engine only to measure speed.",
            strategy.name,
            extra=FOR_SERVERS,
        )
    elif "tiled" in fidelities:
        logger.warning(
            "OUTPUTS ARE NOT MEANINGFUL for prompts that were not recorded: they get tiled KV, "
            "which has real values but is approximate.",
            extra=FOR_SERVERS,
        )
    elif "stitched" in fidelities:
        logger.warning(
            "OUTPUTS ARE NOT MEANINGFUL for prompts that were not recorded: they get stitched KV, "
            "so the model continues a recorded passage and not the prompt.",
            extra=FOR_SERVERS,
        )
    if prefix_caching:
        logger.warning(
            "prefix caching is on. Equal prompts will share blocks, which flatters decode speed, "
            "and filled blocks get cached. Pass --no-enable-prefix-caching to avoid both.",
            extra=FOR_SERVERS,
        )


def report_groups(config: FillConfig, groups: Sequence[ResolvedGroup]) -> None:
    per_request = filled_for_each_request(config, [resolved.group for resolved in groups])
    rows: list[Sequence[object]] = [HEADINGS]
    for resolved in groups:
        group = resolved.group
        if not resolved.layers:
            why = group.skipped or "no layer on this worker"
            rows.append((group.index, group.kind, 0, group.block_size, "-", "-", f"nothing: {why}"))
        alike: Counter[tuple[str, int, str, str]] = Counter()
        for layer in resolved.layers:
            page = layer.page_format
            kind = page.kind + (" (window)" if group.kind == "window" else "")
            what = _what_is_written(config.strategy, layer)
            if config.startup_fill and config.strategy.writes:
                what += ", for each request" if group in per_request else ", at start-up"
            alike[kind, page.kernel_block_size or group.block_size, _stored_as(layer), what] += 1
        for (kind, *rest), count in alike.items():
            rows.append((group.index, kind, count, group.block_size, *rest))
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    logger.info("KV groups\n%s", "\n".join(lines))
    _warn_of_gaps(config.strategy, groups)


def _stored_as(layer: CacheLayer) -> str:
    page = layer.page_format
    if layer.is_opaque:
        return "packed"
    return page.dtype + ("" if page.codec.is_elementwise else f" ({page.format})")


def _what_is_written(strategy: Strategy, layer: CacheLayer) -> str:
    if not strategy.writes:
        return "nothing"
    if isinstance(strategy, RawStrategy | ReplayStrategy) or not layer.is_opaque:
        return strategy.name
    return "zeros (circular buffer)" if layer.page_format.kind == "ring" else "zeros (no codec)"


def _warn_of_gaps(strategy: Strategy, groups: Sequence[ResolvedGroup]) -> None:
    layers = [layer for group in groups for layer in group.layers]
    if not strategy.writes and "synthetic" in strategy.fidelities():
        has_state = any(not layer.page_format.tokens_per_page for layer in layers)
        if has_state or formats_overlay(groups):
            logger.warning(
                "strategy %r writes nothing, and this model's groups keep different formats in "
                "the same memory: stale bytes can read as NaN, which changes MoE routing.",
                strategy.name,
            )
        if any(layer.page_format.kind == "indexer" for layer in layers):
            logger.warning("in blocks that were never written, %s.", TIED_SCORES)
    elif any(_what_is_written(strategy, layer) == "zeros (no codec)" for layer in layers):
        logger.warning(
            "some layers are in a packed format that has no codec, so they get zeros and not "
            "the values of strategy %r. `replay` works with any format.",
            strategy.name,
        )
