import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvfill.core.cache.codec import Codec

FP8 = torch.float8_e4m3fn
CODECS = [
    Codec("plain", torch.bfloat16, 8, 4),
    Codec("keys_transposed", torch.float32, 8, 8),
    Codec("per_token_head", torch.int8, 32, 32),
    Codec("per_token_head", FP8, 32, 32),
    Codec("ds_mla", FP8, 576),
    Codec("ds_mla_v4", FP8, 512),
    Codec("indexer", FP8, 128),
]


@pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.format)
@given(seed=st.integers(0, 1 << 32), exponent=st.integers(-20, 20) | st.none())
def test_decoding_gives_back_what_was_encoded(codec, seed, exponent):
    values = torch.randn(2, 5, 3, codec.channels, generator=torch.Generator().manual_seed(seed))
    values *= 0 if exponent is None else 10.0**exponent
    planes = [plane.flatten(2) for plane in codec.encode(codec.arrange(values))]
    decoded = codec.decode(torch.cat(planes, dim=2).view(2, 3, 5, -1)).transpose(1, 2)
    assert ((decoded - values).abs() <= values.abs().amax(-1, keepdim=True) / 16).all()
