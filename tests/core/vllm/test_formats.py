"""Values read back as they were asked for, in every format."""

from dataclasses import replace

import pytest
import torch
from vllm.platforms import current_platform

from kvfill.plugins import Layer
from tests.support import formats, readers
from tests.support import groups as kv
from tests.support.formats import FORMATS, case, quantized, with_modules
from tests.support.plugins import pattern
from tests.support.rig import POISON, Rig

NAMES = list(map(case, FORMATS))
PATTERNED = "tests.support.plugins:Patterned"


def filled(name, strategy, layout=None):
    """The rig, and the blocks of one request."""
    cache_dtype, group, *_ = chosen = FORMATS[name]
    layout = layout or chosen.layouts[0]
    rig = Rig([group()], {"strategy": strategy}, cache_dtype=cache_dtype, layout=layout)
    request = rig.add(48)
    rig.step()
    assert (rig.memory()[~rig.mask_of({0: rig.table(request)})] == POISON).all()
    return rig, rig.table(request)


def read_back(name, strategy, layout=None):
    rig, blocks = filled(name, strategy, layout)
    return FORMATS[name].read(rig.layers()[1], blocks)


@pytest.mark.parametrize("value", [0.015, -0.37])
@pytest.mark.parametrize("name", NAMES)
def test_a_constant_reads_back(name, value):
    values = read_back(name, {"name": "constant", "value": value})
    assert (values - value).abs().max() <= abs(value) * FORMATS[name].error


@pytest.mark.parametrize("name", NAMES)
def test_random_values_read_back_with_their_mean_and_std(name):
    values = read_back(name, {"name": "random", "mean": 2.0, "std": 1.0})
    assert values.mean() == pytest.approx(2.0, abs=0.1)
    assert values.std() == pytest.approx(1.0, abs=0.1)
    rows = values.flatten(0, 2)
    assert len(rows.unique(dim=0)) == len(rows), "equal keys would tie top-k scores"


@pytest.mark.parametrize("strategy", [PATTERNED, f"{PATTERNED}Bank"])
@pytest.mark.parametrize(
    ("name", "layout"), [case(name, layout) for name in FORMATS for layout in FORMATS[name].layouts]
)
def test_each_value_lands_on_its_token_head_and_channel(name, strategy, layout):
    rig, blocks = filled(name, strategy, layout)
    values = FORMATS[name].read(rig.layers()[1], blocks).transpose(1, 2)
    layer = Layer(name="", kind="attention", shape=values.shape[1:], dtype=torch.float32)
    expected = torch.stack([pattern(layer) * scale for scale in (1, 2, 3)])
    limit = FORMATS[name].error * expected.abs().amax(-1, keepdim=True)
    assert ((values - expected).abs() <= limit).all()
    # `inspect` reads a recording of these pages as vLLM reads them, but for its bfloat16 output.
    target = rig.worker._groups[0].layers[1]
    torch.testing.assert_close(
        target.page_format.decode(target.view[blocks]), values, rtol=0.004, atol=0
    )


@pytest.mark.parametrize("name", ["nvfp4_swizzled", "nvfp4_ds_mla", "indexer"])
def test_a_flat_bank_keeps_each_scale_with_its_data(name):
    values = read_back(name, "tests.support.plugins:Staircase").flatten(0, 2)
    first = values[:, :1]
    assert len(first.unique()) > 3
    # Each token's channels are one value, but for the steps between its groups of 16.
    steps = 2.0 ** (torch.arange(values.shape[1]) // 16 % 3)
    assert ((values / steps - first).abs() <= first * 0.25).all()


@pytest.mark.parametrize(
    ("name", "value", "stored", "warning"),
    [
        ("fp8", 1e4, 448, "clamped to ±448"),
        ("fp8", 1e-4, 0, "rounds to zero in float8_e4m3fn"),
        ("fp16", -1e300, -65504, "clamped to ±65504"),
        ("nvfp4", 1e4, 2688, "clamped to ±2688"),
        ("nvfp4", 1e-4, 0, "rounds to zero in float4_e2m1fn_x2"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_warned_of(name, value, stored, warning, log):
    assert (read_back(name, {"name": "constant", "value": value}) == stored).all()
    assert sum(warning in line for line in log) == 1


@pytest.mark.parametrize(
    ("cache_dtype", "group", "rocm"),
    [
        ("int4_per_token_head", lambda: formats.per_token_head("int4_per_token_head"), False),
        ("fp8_ds_mla", lambda: formats.packed_mla(600), False),
        ("nvfp4", formats.nvfp4, True),
    ],
)
def test_a_packed_format_with_no_codec_gets_zeros_and_says_so(
    cache_dtype, group, rocm, log, monkeypatch
):
    rig = Rig([group()], {"strategy": "random"}, cache_dtype=cache_dtype)
    log.clear()
    with monkeypatch.context() as platform:
        platform.setattr(current_platform, "is_rocm", lambda: rocm)
        rig.worker.register_kv_caches(rig.caches)
    request = rig.add(48)
    rig.step()
    rig.assert_wrote({0: rig.table(request)})
    assert not rig.pages(request, 3).any()
    assert any("KV groups" in line and "zeros (no codec)" in line for line in log)
    assert any(line.startswith("WARNING") and "no codec" in line for line in log)


@pytest.mark.latest_only
@pytest.mark.parametrize("size", [584, 528])
def test_on_mi300_only_deepseek_v4s_window_cache_is_fnuz(size, monkeypatch):
    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
    compressed = formats.deepseek_v4(size)
    window = kv.mla_window(formats.deepseek_v4(size, tokens_per_state=1))
    extra = {"strategy": {"name": "constant", "value": 0.9}}
    rig = Rig([compressed, window], extra, cache_dtype="fp8_ds_mla", layout="BLHNC")
    request = rig.add(48)
    rig.step()
    for index, use_fnuz in enumerate([False, True]):
        values = readers.deepseek_v4(rig.layers(index)[0], rig.table(request, index), use_fnuz)
        assert (values - 0.9).abs().max() < 0.9 * formats.FP8_ERROR


@pytest.mark.parametrize(
    ("engine", "drafter", "dtype"),
    [("auto", "fp8", readers.FP8), ("fp8", "fp8_e5m2", torch.float8_e5m2)],
)
def test_a_drafter_with_its_own_kv_dtype_gets_its_own_format(engine, drafter, dtype):
    draft = with_modules(kv.attention(**quantized(drafter)), "FLASH_ATTN", kv_cache_dtype=drafter)
    rig = Rig([draft], {"strategy": {"name": "constant", "value": 0.75}}, cache_dtype=engine)
    request = rig.add(48)
    rig.step()
    assert (rig.pages(request, 3).view(dtype).float() == 0.75).all()


def test_a_backend_with_its_own_order_gets_values_and_a_warning(log):
    spec = replace(kv.attention().specs[0], num_head_slots=2, state_content_bytes=2 * 8 * 2)
    rig = Rig([kv.GroupDef("FullAttention", [spec])], {"strategy": PATTERNED})
    request = rig.add(17)
    rig.step()
    assert rig.pages(request, 1).float().std() == pytest.approx(3, abs=0.3)
    assert sum("not their channel and token" in line for line in log) == 1
