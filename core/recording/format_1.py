"""Format 1 says less than format 2 of the engine and of some pages. Its bytes are the same."""

from collections.abc import Collection

from kvfill.core.cache.page_format import PageFormat

FNUZ = "float8_e4m3fnuz"
# Keys of an engine's identity, and what goes unnoticed without each.
NOT_IN_FORMAT_1 = {
    "model_weights_throughout": "weights beyond the first 4 KiB of a tensor",
    "loaded_config": "--hf-config-path",
    "long_rope": "the LongRoPE factors that --max-model-len selects",
    "disable_sliding_window": "--disable-sliding-window",
    "draft_weights_throughout": "the drafter's weights beyond the first 4 KiB of a tensor",
    "draft_config": "the drafter's config",
}


def as_format_2(
    recorded: PageFormat, here: PageFormat, engine: Collection[PageFormat]
) -> PageFormat:
    """The recorded layer, with what format 1 could not know taken from the engine's own."""
    unknown = ["keeps_order"]
    # On MI300 it gave DeepSeek V4's compressed cache the fp8 type of the window cache.
    on_mi300 = any(layer.dtype == FNUZ for layer in engine)
    if (recorded.format, recorded.dtype) == ("ds_mla_v4", FNUZ) and on_mi300:
        unknown.append("dtype")
    # With padding between kernel pages it missed each block's last bytes, and cannot be replayed.
    if here.kernel_pages > 1 and not here.kernel_page_padding:
        unknown += ("kernel_pages", "kernel_block_size")
    return recorded.model_copy(update={field: getattr(here, field) for field in unknown})
