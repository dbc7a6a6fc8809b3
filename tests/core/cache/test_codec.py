import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.core.cache.codec import Codec
from kvfill.core.cache.numbers import E4M3, FP4
from kvfill.core.cache.page_format import PageFormat

FNUZ = torch.float8_e4m3fnuz
ANY_SCALE, E4M3_SCALE = (-20, 20), (-1, 2)
# Each codec, its error as a share of a token's peak, and the powers of ten that it holds.
CODECS = [
    (Codec("plain", torch.bfloat16, 8, 4), 2**-8, ANY_SCALE),
    (Codec("plain", torch.float32, 8, 4), 0, ANY_SCALE),
    (Codec("keys_transposed", torch.float32, 8, 8), 0, ANY_SCALE),
    (Codec("per_token_head", torch.int8, 32, 32), 1 / 253, ANY_SCALE),
    (Codec("per_token_head", E4M3, 32, 32), 1 / 27, ANY_SCALE),
    (Codec("ds_mla", E4M3, 576), 1 / 16, ANY_SCALE),
    (Codec("ds_mla_nope", E4M3, 512), 1 / 16, ANY_SCALE),
    (Codec("ds_mla_v4", FNUZ, 512), 1 / 16, ANY_SCALE),
    (Codec("ds_mla_v41", E4M3, 512), 1 / 16, ANY_SCALE),
    (Codec("indexer", E4M3, 128), 1 / 16, ANY_SCALE),
    (Codec("indexer_fp4", FP4, 128), 1 / 5, ANY_SCALE),
    (Codec("mxfp4_mla", FP4, 512), 1 / 5, ANY_SCALE),
    (Codec("nvfp4_ds_mla", FP4, 576), 1 / 5, (-1, 1)),
    (Codec("nvfp4_ds_mla_v41", FP4, 512), 1 / 5, E4M3_SCALE),
    (Codec("nvfp4", FP4, 64, 64), 1 / 5, E4M3_SCALE),
    (Codec("nvfp4_swizzled", FP4, 64, 64), 1 / 5, E4M3_SCALE),
]


@pytest.mark.parametrize(("codec", "error", "powers"), CODECS, ids=[c.format for c, *_ in CODECS])
@settings(max_examples=30)
@given(seed=st.integers(0, 1 << 32), data=st.data())
def test_decoding_gives_back_what_was_encoded(codec, error, powers, seed, data):
    heads = 1 if len(codec.record_bytes) == 2 else 3  # Only one head ever has scales at the end.
    shape, page_shape = [8, heads, codec.channels], [heads, 8, sum(codec.record_bytes)]
    page = PageFormat.of(codec, kind="attention", shape=shape, page_shape=page_shape)
    values = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    values *= 10.0 ** data.draw(st.integers(*powers) | st.just(-math.inf))
    decoded = page.decode(torch.cat(page.encode(values), dim=1).view(2, *page_shape))
    assert ((decoded - values).abs() <= error * values.abs().amax(-1, keepdim=True)).all()


def test_scaled_fnuz_never_uses_the_code_that_is_nan_in_ocp():
    data, _ = Codec("indexer", FNUZ, 128).encode(torch.full((1, 128), 239.0))
    assert data.view(E4M3).float().isfinite().all()
