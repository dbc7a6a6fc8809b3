"""Replay on the real scheduler and allocator, from recordings of noise."""

import shlex
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvfill.cli.main import main
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.vllm.scheduler import ConnectorScheduler
from kvfill.errors import KVFillError
from tests.support import formats, replays
from tests.support import groups as kv
from tests.support.recordings import noise, rewrite_as_format_1
from tests.support.replays import receipt_of, replay_on_rig
from tests.support.rig import LAYOUTS, Rig, interface
from tests.support.tokens import prompt_of

PROMPT = prompt_of(100)
assert_holds = partial(replays.assert_holds, prompt=PROMPT)


@pytest.fixture
def replay(tmp_path):
    return partial(replay_on_rig, tmp_path, prompts=[PROMPT])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_recorded_prompt_gets_its_pages_in_any_layout_and_blocks(layout, replay):
    rig = Rig(extra=replay(prompts=[prompt_of(50, 1), PROMPT]), layout=layout, num_blocks=40)
    other, request = rig.add(prompt_of(50, 1)), rig.add(PROMPT)
    rig.step()
    rig.assert_wrote({0: rig.table(other) + rig.table(request)})
    assert_holds(rig, request, range(7))
    assert_holds(rig, other, range(4), prompt=prompt_of(50, 1))
    assert receipt_of(rig, request) == ("exact", 99, 0)


def test_another_manager_block_size_over_the_same_kernel_blocks_carries_over(replay):
    rig = Rig([kv.attention(block_size=64).changed(kernel_block_size=16)], replay())
    request = rig.add(PROMPT)
    rig.step()
    assert_holds(rig, request, range(7))


def test_a_prefix_is_exact_without_recurrent_state(replay):
    rig = Rig([kv.attention(), kv.window()], replay([kv.attention(), kv.window()]))
    request = rig.add(PROMPT[:70])
    rig.step()
    assert_holds(rig, request, range(5))
    assert_holds(rig, request, [2, 3, 4], group=1, first=2)
    assert receipt_of(rig, request) == ("exact", 69, 0)


@pytest.mark.parametrize(("length", "fidelity"), [(100, "exact"), (70, "tiled")])
def test_with_recurrent_state_only_the_whole_prompt_is_exact(length, fidelity, replay):
    groups = [kv.attention(), kv.mamba()]
    rig = Rig(groups, replay(groups))
    request = rig.add(PROMPT[:length])
    rig.step()
    assert_holds(rig, request, [0], group=1)
    assert receipt_of(rig, request) == (fidelity, length - 1, 0)


def test_it_replays_on_top_of_a_local_prefix_hit(replay):
    rig = Rig(extra=replay(), prefix_caching=True)
    rig.add(PROMPT[:40])
    rig.step()
    request = rig.add(PROMPT)
    rig.step()
    assert_holds(rig, request, range(7))
    assert receipt_of(rig, request) == ("exact", 99 - 32, 0)


def test_an_exact_request_never_takes_tiled_blocks_from_the_prefix_cache(replay):
    rig = Rig(extra=replay(), prefix_caching=True)
    tiled = rig.add(PROMPT[:40] + prompt_of(50, 9))
    rig.step()
    request = rig.add(PROMPT)
    rig.step()
    assert not set(rig.table(tiled)) & set(rig.table(request))
    assert receipt_of(rig, request) == ("exact", 99, 0)


def test_another_prompt_is_tiled_from_the_full_pages(replay, log):
    extra = replay(prompts=[[1, 2, 3], PROMPT])
    log.clear()
    rig = Rig(extra=extra)
    requests = [rig.add(230) for _ in range(4)]
    rig.step()
    for request in requests:
        assert_holds(rig, request, [page % 6 for page in range(15)])
    assert receipt_of(rig, requests[0]) == ("tiled", 229, 0)
    assert rig.metrics["requests_filled:tiled"] == 4
    assert sum("approximate" in line for line in log) == 1


def test_another_prompt_can_be_left_to_the_engine(replay, log):
    extra = replay(on_miss="prefill")
    log.clear()
    rig = Rig(extra=extra)
    request = rig.add(prompt_of(230, 1))
    assert receipt_of(rig, request) == (None, 0, 229)
    rig.assert_wrote({})
    assert rig.metrics["requests_not_filled:not_offered"] == 1
    assert not any("NOT MEANINGFUL" in line for line in log)


def test_a_lora_request_is_never_exact(replay):
    from vllm.lora.request import LoRARequest

    rig = Rig(extra=replay())
    request = rig.add(PROMPT, lora_request=LoRARequest("adapter", 1, "adapter"))
    assert receipt_of(rig, request)[0] == "tiled"


def test_after_a_refill_only_the_generated_part_is_recomputed(replay):
    rig = Rig(extra=replay() | {"on_preempt": "refill"})
    request = rig.add(PROMPT, max_tokens=30)
    for _ in range(20):
        rig.step()
    rig.preempt_all()
    rig.poison()
    assert rig.step().num_scheduled_tokens == {request.request_id: 21}
    assert_holds(rig, request, range(7))
    assert receipt_of(rig, request) == ("exact", 198, 20)


def test_a_format_with_no_codec_replays_byte_for_byte(replay):
    mode = interface.KVQuantMode.NVFP4
    groups = [kv.attention(dtype=torch.uint8, kv_quant_mode=mode, state_content_bytes=9)]
    rig = Rig(groups, replay(groups))
    request = rig.add(PROMPT)
    rig.step()
    assert_holds(rig, request, range(7))


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (
            {"groups": [kv.attention(dtype=torch.half)]},
            "dtype is 'bfloat16' in the .* 'float16' here",
        ),
        ({"groups": [kv.attention(block_size=32)]}, "kernel_block_size is 16 in the .* 32 here"),
        ({"groups": [kv.attention(layers=3)]}, "model.layers.02.attn is absent in the recording"),
        ({"parallel": {"tensor_parallel_size": 2}}, "tensor_parallel_size is 1 in the .* 2 here"),
    ],
)
def test_a_mismatch_stops_the_start_and_shows_both_values(engine, message, replay):
    extra = replay()
    with pytest.raises(KVFillError, match=message):
        Rig(extra=extra, **engine)


def test_a_recording_converted_for_ranks_with_another_backend_is_taken(replay, tmp_path):
    """On SM100, sparse MLA's backend goes by how many query heads a rank has."""
    latent = kv.mla(max_tp_shards=1)
    extra = replay([formats.with_modules(latent, "FLASHMLA_SPARSE")])
    out = extra["strategy"]["path"] = f"{tmp_path}-converted"
    assert main(["convert", str(tmp_path), "--out", out, "--tensor-parallel-size", "2"]) == 0
    groups = [formats.with_modules(latent, "FLASHINFER_MLA_SPARSE")]
    rig = Rig(groups, extra, parallel={"tensor_parallel_size": 2, "rank": 1})
    request = rig.add(PROMPT)
    rig.step()
    assert_holds(rig, request, range(7))


@pytest.mark.parametrize(
    ("group", "backends", "format_1"),
    [
        (kv.attention(), ("TRITON_ATTN", "ROCM_AITER_UNIFIED_ATTN"), False),
        (kv.attention(), ("ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"), False),
        (kv.attention(num_head_slots=2, state_content_bytes=32), None, False),
        (kv.mla(dtype=torch.uint8, state_content_bytes=9), ("FLASHMLA", "TRITON_MLA"), False),
        (kv.attention(), None, True),
    ],
    ids=["may shuffle", "may have shuffled", "separate slots", "no codec", "format 1"],
)
def test_another_backend_is_refused_where_the_bytes_may_mean_something_else(
    group, backends, format_1, replay, tmp_path
):
    one, other = backends or ("FLASH_ATTN", "FLASHINFER")
    extra = replay([formats.with_modules(group, one)])
    if format_1:
        rewrite_as_format_1(tmp_path, {})
    with pytest.raises(KVFillError, match=f"backend is '{one}' in the recording and '{other}' h"):
        Rig([formats.with_modules(group, other)], extra)


def test_checksums_are_verified_at_start_up_unless_that_is_turned_off(replay, tmp_path):
    extra = replay()
    (path,) = tmp_path.glob("pages/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(KVFillError, match="fails its checksum"):
        Rig(extra=extra)
    rig = Rig(extra={"strategy": extra["strategy"] | {"verify": False}})
    assert receipt_of(rig, rig.add(PROMPT))[0] == "exact"


def test_startup_fill_is_refused(replay):
    extra = replay() | {"startup_fill": True}
    with pytest.raises(ValueError, match="'startup_fill' needs a synthetic strategy"):
        Rig(extra=extra)


@pytest.mark.parametrize(("name", "size"), [("ds_mla_nope", 528), ("nvfp4_ds_mla", 352)])
def test_what_format_1_kept_as_opaque_bytes_still_replays(name, size, replay, tmp_path):
    groups = [formats.FORMATS[name].group()]
    extra = replay(groups)
    opaque = {"format": "opaque", "dtype": "uint8", "key_channels": size, "shape": [16, 1, size]}
    rewrite_as_format_1(tmp_path, opaque)
    rig = Rig(groups, extra)
    request = rig.add(PROMPT)
    rig.step()
    assert_holds(rig, request, range(7))


def test_format_1_from_mi300_replays_there_and_nowhere_else(replay, tmp_path, monkeypatch):
    from vllm.platforms import current_platform

    groups = [formats.deepseek_v4(584), kv.mla_window(formats.deepseek_v4(584))]
    with monkeypatch.context() as mi300:
        mi300.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
        extra = replay(groups)
        rewrite_as_format_1(tmp_path, {"dtype": "float8_e4m3fnuz"})
        rig = Rig(groups, extra)
        assert receipt_of(rig, rig.add(PROMPT)) == ("exact", 99, 0)
    with pytest.raises(KVFillError, match="dtype is 'float8_e4m3fnuz' in the recording"):
        Rig(groups, extra)


MORE = prompt_of(300, 5)


@pytest.mark.parametrize(
    ("prompt", "options", "receipt"),
    [
        (PROMPT + MORE[:20], {}, ("exact", 99, 20)),
        (PROMPT[:60] + MORE[:20], {}, ("exact", 60, 19)),
        (PROMPT + MORE[:98], {}, ("exact", 99, 98)),
        (PROMPT + MORE[:99], {}, ("tiled", 198, 0)),
        (PROMPT + MORE[:20], {"max_computed_tokens": 20}, ("exact", 99, 20)),
        (PROMPT + MORE[:20], {"max_computed_tokens": 19}, ("tiled", 119, 0)),
        (PROMPT + MORE, {"on_miss": "prefill", "max_computed_tokens": 0}, ("exact", 99, 300)),
        (PROMPT[:16] + MORE, {"on_miss": "prefill"}, ("exact", 16, 299)),
        (PROMPT[:15] + MORE, {"on_miss": "prefill"}, (None, 0, 314)),
    ],
    ids=range(9),
)
def test_the_longest_recorded_prefix_is_replayed_and_the_rest_computed(
    prompt, options, receipt, replay, log
):
    rig = Rig(extra=replay(prompts=[PROMPT[:30], PROMPT], **options))
    request = rig.add(prompt)
    rig.step()
    if receipt[1] in (60, 99):
        assert_holds(rig, request, range(-(-receipt[1] // 16)))
    assert receipt_of(rig, request) == receipt
    assert sum("filled only in part" in line for line in log) == (receipt[0] == "exact")


@pytest.mark.parametrize(
    ("prompt", "receipt"),
    [(PROMPT + MORE[:20], ("exact", 99, 20)), (PROMPT[:90] + MORE[:9], ("exact", 69, 29))],
    ids=["longest", "shorter"],
)
def test_with_recurrent_state_only_a_whole_recorded_prompt_is_a_prefix(prompt, receipt, replay):
    groups = [kv.attention(), kv.mamba()]
    rig = Rig(groups, replay(groups, prompts=[PROMPT[:70], PROMPT]))
    request = rig.add(prompt)
    rig.step()
    assert_holds(rig, request, [0], group=1, prompt=PROMPT[: receipt[1] + 1])
    assert receipt_of(rig, request) == receipt


def test_the_mismatch_error_prints_a_command_that_mends_it(replay, tmp_path):
    extra, groups = replay(), [kv.attention(block_size=32, num_kv_heads=1)]
    parallel = {"tensor_parallel_size": 2, "rank": 1}
    with pytest.raises(KVFillError) as refusal:
        Rig(groups, extra, parallel=parallel)
    assert main(shlex.split(str(refusal.value).partition("To convert it: kvfill ")[2])) == 0
    extra["strategy"]["path"] += "-converted"
    rig = Rig(groups, extra, parallel=parallel)
    request = rig.add(PROMPT)
    rig.step()
    layer = rig.worker._groups[0].layers[0]
    recorded = noise(PROMPT, 0, layer.name, RecordingReader(tmp_path).manifest.ranks[0][layer.name])
    second_head = recorded[:, 1].flatten(0, 1)[:99]
    assert torch.equal(layer.view[rig.table(request)].flatten(0, 2)[:99], second_head)


def test_format_1_replays_with_a_warning_of_what_is_unchecked(replay, tmp_path, log):
    extra = replay()
    Rig(extra=extra)
    assert not any("unchecked" in line for line in log)
    rewrite_as_format_1(tmp_path, {})
    rig = Rig(extra=extra)
    assert receipt_of(rig, rig.add(PROMPT)) == ("exact", 99, 0)
    (warning,) = (line for line in log if "unchecked" in line)
    assert all(gap in warning for gap in ("4 KiB", "--hf-config-path", "LongRoPE"))


@pytest.mark.parametrize(("modules", "warnings"), [(1, 0), (3, 1)])
def test_several_mtp_modules_are_warned_of(modules, warnings, replay, log):
    from vllm.config import SpeculativeConfig

    rig = Rig(extra=replay())
    speculation = object.__new__(SpeculativeConfig)
    config = SimpleNamespace(
        num_nextn_predict_layers=modules, model_type="deepseek_mtp", n_predict=modules
    )
    draft = SimpleNamespace(hf_config=config, hf_text_config=config)
    vars(speculation).update(method="mtp", num_speculative_tokens=3, draft_model_config=draft)
    rig.config.speculative_config = speculation
    ConnectorScheduler(rig.worker._config, rig.config, rig.kv_cache_config)
    assert sum("several MTP modules" in line for line in log) == warnings
