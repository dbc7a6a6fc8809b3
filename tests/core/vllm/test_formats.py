"""Values read back as asked. Each reader here follows vLLM's source and shares no code with
kvfill's codecs."""

from dataclasses import replace

import pytest
import torch

from kvfill.plugins import Layer
from tests.support import groups as kv
from tests.support.plugins import pattern
from tests.support.rig import Rig, interface

FP8 = torch.float8_e4m3fn


def quantized(cache_dtype):
    dtype = torch.int8 if cache_dtype.startswith("int8") else torch.uint8
    return {"dtype": dtype, "kv_quant_mode": interface.get_kv_quant_mode(cache_dtype)}


def per_token_head(cache_dtype):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    group = kv.attention(head_size=32, **quantized(cache_dtype))
    return group.changed(specs=[TritonAttentionBackend.customize_spec(s) for s in group.specs])


def ds_mla(**spec):
    return kv.mla(cache_dtype_str="fp8_ds_mla", **quantized("fp8_ds_mla"), **spec)


def read_per_token_head(dtype):
    def read(layer):
        from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

        # vLLM's own code finds the scales. Older versions also reset them, hence the backup.
        backup = layer.clone()
        impl = object.__new__(TritonAttentionImpl)
        impl._set_kv_ptr_range = False
        impl._ensure_scale_caches(layer)
        layer.copy_(backup)
        sides = zip(layer.chunk(2, -1), (impl._k_scale_cache, impl._v_scale_cache), strict=True)
        return torch.cat(
            [side[..., :-4].view(dtype).float() * scale.mT[..., None] for side, scale in sides], -1
        )

    return read


def read_ds_mla(layer):
    """flashmla_sparse.py: 512 fp8, a float32 scale for each 128, and 64 bfloat16."""
    scales = layer[..., 512:528].view(torch.float32).repeat_interleave(128, -1)
    rotary = layer[..., 528:].view(torch.bfloat16).float()
    return torch.cat([layer[..., :512].view(FP8).float() * scales, rotary], -1)


def read_ds_mla_v4(layer):
    """deepseek_v4's cache_utils.py: rows of 448 fp8 and 64 bfloat16, then rows of 8 exponents."""
    blocks, _, slots, _ = layer.shape
    flat = layer.flatten(1)
    rows = flat[:, : slots * 576].reshape(blocks, 1, slots, 576)
    exponents = flat[:, slots * 576 :].reshape(blocks, 1, slots, 8)[..., :7].float() - 127
    latent = rows[..., :448].view(FP8).float() * exponents.exp2().repeat_interleave(64, -1)
    return torch.cat([latent, rows[..., 448:].view(torch.bfloat16).float()], -1)


def read_indexer(layer):
    """indexer_k_quant_and_cache: every token's 128 fp8, then every token's float32 scale."""
    blocks, _, slots, _ = layer.shape
    flat = layer.flatten(1)
    keys = flat[:, : slots * 128].view(FP8).float().view(blocks, 1, slots, 128)
    return keys * flat[:, slots * 128 :].view(torch.float32)[:, None, :, None]


# The cache dtype, the group, its reader, and the error that its precision allows.
FORMATS = {
    "fp16": ("auto", lambda: kv.attention(dtype=torch.float16), lambda x: x.float(), 0.001),
    "mla": ("auto", kv.mla, lambda x: x.float(), 0.004),
    "fp8": ("fp8", lambda: kv.attention(**quantized("fp8")), lambda x: x.view(FP8).float(), 0.063),
    "fp8_e5m2": (
        "fp8_e5m2",
        lambda: kv.attention(**quantized("fp8_e5m2")),
        lambda x: x.view(torch.float8_e5m2).float(),
        0.126,
    ),
    "int8_per_token_head": (
        "int8_per_token_head",
        lambda: per_token_head("int8_per_token_head"),
        read_per_token_head(torch.int8),
        0.004,
    ),
    "fp8_per_token_head": (
        "fp8_per_token_head",
        lambda: per_token_head("fp8_per_token_head"),
        read_per_token_head(FP8),
        0.063,
    ),
    "fp8_ds_mla": ("fp8_ds_mla", lambda: ds_mla(state_content_bytes=656), read_ds_mla, 0.063),
    "fp8_ds_mla_v4": (
        "fp8_ds_mla",
        lambda: ds_mla(
            head_size=512,
            state_content_bytes=584,
            model_version="deepseek_v4",
            alignment=576,
            tokens_per_state=4,
        ),
        read_ds_mla_v4,
        0.063,
    ),
    "indexer": (
        "fp8_ds_mla",
        lambda: kv.mla(head_size=132, dtype=torch.uint8),
        read_indexer,
        0.063,
    ),
}


def read_back(name, strategy, layout="LBHNC"):
    cache_dtype, group, read, error = FORMATS[name]
    rig = Rig([group()], {"strategy": strategy}, cache_dtype=cache_dtype, layout=layout)
    request = rig.add(48)
    rig.step()
    assert (rig.memory()[~rig.mask_of({0: rig.table(request)})] == 0xFF).all()
    return read(rig.layers()[1])[rig.table(request)], error


@pytest.mark.parametrize("name", FORMATS)
def test_a_constant_reads_back(name):
    values, error = read_back(name, {"name": "constant", "value": -0.37})
    assert (values + 0.37).abs().max() <= 0.37 * error


@pytest.mark.parametrize("name", FORMATS)
def test_random_values_read_back_with_their_mean_and_std(name):
    values, _ = read_back(name, {"name": "random", "mean": 2.0, "std": 0.5})
    assert values.mean() == pytest.approx(2.0, abs=0.05)
    assert values.std() == pytest.approx(0.5, abs=0.05)
    rows = values.flatten(0, 2)
    assert len(rows.unique(dim=0)) == len(rows), "equal keys would tie top-k scores"


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "BLHNC"])
@pytest.mark.parametrize("strategy", ["Patterned", "PatternedBank"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_value_lands_on_its_token_head_and_channel(name, strategy, layout):
    values, error = read_back(name, f"tests.support.plugins:{strategy}", layout)
    _, heads, tokens, channels = values.shape
    layer = Layer(name="", kind="attention", shape=(tokens, heads, channels), dtype=FP8)
    expected = torch.stack([pattern(layer) * scale for scale in (1, 2, 3)]).transpose(1, 2)
    assert ((values - expected).abs() <= error * expected.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize(
    ("name", "value", "stored", "warning"),
    [
        ("fp8", 1e4, 448, "clamped to ±448"),
        ("fp8", 1e-4, 0, "rounds to zero in float8_e4m3fn"),
        ("fp16", -1e300, -65504, "clamped to ±65504"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_warned_of(name, value, stored, warning, log):
    values, _ = read_back(name, {"name": "constant", "value": value})
    assert (values == stored).all()
    assert sum(warning in line for line in log) == 1


@pytest.mark.parametrize(
    ("cache_dtype", "group"),
    [
        (
            "nvfp4",
            lambda: kv.attention(num_head_slots=4, state_content_bytes=9, **quantized("nvfp4")),
        ),
        ("int4_per_token_head", lambda: per_token_head("int4_per_token_head")),
        ("fp8_ds_mla", lambda: ds_mla(head_size=512, state_content_bytes=528)),
        ("fp8_ds_mla", lambda: kv.mla(head_size=68, dtype=torch.uint8)),
    ],
)
def test_a_packed_format_with_no_codec_gets_zeros_and_says_so(cache_dtype, group, log):
    rig = Rig([group()], {"strategy": "random"}, cache_dtype=cache_dtype)
    request = rig.add(48)
    rig.step()
    rig.assert_wrote({0: rig.table(request)})
    assert not rig.pages(request, 3).any()
    assert any("KV groups" in line and "zeros (no codec)" in line for line in log)
    assert any(line.startswith("WARNING") and "no codec" in line for line in log)


def test_sparse_mla_and_its_indexer_share_a_group():
    latent = ds_mla(state_content_bytes=656).specs[0]
    indexer = kv.mla_spec(head_size=132, dtype=torch.uint8, cache_role="indexer")
    group = kv.GroupDef("FullAttention", [latent, indexer] * 2)
    rig = Rig([group], cache_dtype="fp8_ds_mla", layout="BLHNC")
    request = rig.add(48)
    rig.step()
    for read, layer in zip([read_ds_mla, read_indexer] * 2, rig.layers(), strict=True):
        assert (read(layer)[rig.table(request)] - 0.015).abs().max() < 0.001


def test_a_backend_with_its_own_order_gets_values_and_a_warning(log):
    spec = replace(kv.attention().specs[0], num_head_slots=2, state_content_bytes=2 * 8 * 2)
    rig = Rig(
        [kv.GroupDef("FullAttention", [spec])], {"strategy": "tests.support.plugins:Patterned"}
    )
    request = rig.add(17)
    rig.step()
    assert rig.pages(request, 1).float().std() == pytest.approx(3, abs=0.3)
    assert sum("not their channel and token" in line for line in log) == 1
