"""Format 1 named some pages less exactly than format 2 does. Their bytes are the same."""

from collections.abc import Collection

from kvfill.core.cache.page_format import PageFormat

CODEC_FIELDS = ("shape", "dtype", "format", "key_channels", "value_channels")
FNUZ = "float8_e4m3fnuz"


def as_format_2(
    recorded: PageFormat, here: PageFormat, engine: Collection[PageFormat]
) -> PageFormat:
    """The recorded layer, with what format 1 could not know taken from the engine's own."""
    unknown: list[str] = []
    if recorded.format == "opaque":
        unknown += CODEC_FIELDS
    # On MI300 it gave DeepSeek V4's compressed cache the fp8 type of the window cache.
    on_mi300 = any(layer.dtype == FNUZ for layer in engine)
    if (recorded.format, recorded.dtype) == ("ds_mla_v4", FNUZ) and on_mi300:
        unknown.append("dtype")
    # With padding between kernel pages it missed each block's last bytes, and cannot be replayed.
    if here.kernel_pages > 1 and not here.kernel_page_padding:
        unknown += ("kernel_pages", "kernel_block_size")
    return recorded.model_copy(update={field: getattr(here, field) for field in unknown})
