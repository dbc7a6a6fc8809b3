"""Finding a rotary rule, on keys that vLLM's own modules have turned."""

import json

import pytest
import torch

from kvfill.core.cache.codec import Codec
from kvfill.core.cache.numbers import E4M3, FP4
from kvfill.core.recording.convert import Conversion
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.manifest import Manifest
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.rotary import RotaryRule
from kvfill.core.recording.rotary_fit import NO_POSITION, best_rule, frequencies_of
from tests.support import groups as kv
from tests.support.passages import Stitched, vllm_rope
from tests.support.tokens import prompt_of

SCALED = {"factor": 4.0, "original_max_position_embeddings": 4096}
VARIANTS = {
    "plain": {},
    "another base": {"rope_theta": 1e6},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "yarn": {"rope_type": "yarn", **SCALED},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
}


def spectra(channels=64):
    return [frequencies_of(vllm_rope(channels, **one).cos_sin_cache) for one in VARIANTS.values()]


def keys_at(positions, rope, first=0):
    """One token's keys, `[heads, positions, 128]`."""
    keys = torch.randn(2, 128, generator=torch.Generator().manual_seed(0)).repeat(
        len(positions), 1, 1
    )
    rotary = keys[..., first : first + 64].contiguous()
    keys[..., first : first + 64] = rope.forward_native(torch.tensor(positions), rotary, rotary)[1]
    return keys.transpose(0, 1)


@pytest.mark.parametrize("first", [0, 64])
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_rule_found_in_160_tokens_holds_at_16k(variant, neox, first):
    rope = vllm_rope(64, neox, **VARIANTS[variant])
    rule = best_rule(keys_at(range(40, 160), rope, first), 1, spectra())
    keys = keys_at([20], rope, first)
    rule.rotate_(keys[..., rule.channels], rule.turns(torch.tensor([16_000])))
    torch.testing.assert_close(keys, keys_at([16_020], rope, first), atol=0.01, rtol=0)


def test_a_table_in_bfloat16_gives_angles_as_good_as_its_own_at_any_position():
    exact, rounded = (vllm_rope(64, dtype=t).cos_sin_cache for t in (torch.float32, torch.bfloat16))
    error = torch.tensor(frequencies_of(exact), dtype=torch.float64)
    error -= torch.tensor(frequencies_of(rounded), dtype=torch.float64)
    assert error.abs().max() * len(exact) < 2**-7


@pytest.mark.parametrize("table", [torch.randn(999, 8), torch.ones(9, 3), torch.ones(9, 2, 4)])
def test_a_table_that_is_no_rotation_gives_no_frequencies(table):
    assert frequencies_of(table) is None


@pytest.mark.parametrize("codec", [Codec("indexer", E4M3, 128), Codec("indexer_fp4", FP4, 128)])
@pytest.mark.parametrize("tokens_per_slot", [1, 4, 128])
def test_the_rule_is_found_in_quantised_and_compressed_keys(codec, tokens_per_slot):
    positions = range(tokens_per_slot, max(160, 6 * tokens_per_slot), tokens_per_slot)
    keys = codec.decode(codec.encode(keys_at(positions, vllm_rope(64, False), 64)))
    expected = RotaryRule(frequencies=spectra()[0], pairing="neighbours", first_channel=64)
    assert best_rule(keys, tokens_per_slot, spectra()[:3]) == expected


def test_keys_that_hold_no_position_get_no_rotation():
    assert best_rule(keys_at([0] * 120, vllm_rope(64)), 1, spectra()) == NO_POSITION


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(lambda: keys_at(range(120), vllm_rope(64, rope_theta=500.0)), id="other base"),
        pytest.param(lambda: keys_at(range(120), vllm_rope(64), first=32), id="other channels"),
        pytest.param(lambda: torch.zeros(2, 120, 128), id="never written"),
        pytest.param(lambda: torch.full((2, 120, 128), torch.nan), id="not finite"),
    ],
)
def test_keys_that_follow_no_known_rule_get_none(keys):
    assert best_rule(keys(), 1, spectra()) is None


def test_a_conversion_keeps_the_rules(tmp_path):
    Stitched(tmp_path / "old", [kv.attention()], [prompt_of(40)])
    old = RecordingReader(tmp_path / "old")
    Conversion(old, 2, 32).write(tmp_path / "new")
    assert RecordingReader(tmp_path / "new").manifest.rotary == old.manifest.rotary != []


def test_a_rule_that_reaches_beyond_the_keys_is_refused(tmp_path):
    Stitched(tmp_path, [kv.attention()], [prompt_of(40)])
    content = json.loads((tmp_path / "manifest.json").read_text())
    del content["checksum"]
    content["rotary"][0]["first_channel"] = 6
    (tmp_path / "manifest.json").write_bytes(Manifest(**content).to_json())
    with pytest.raises(RecordingError, match=r"rotary rule of .* does not fit its keys"):
        RecordingReader(tmp_path)
