"""What replay and stitching ask of a GPU: launches, bytes over the bus, memory and no waiting."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from vllm.third_party import pynvml

from benchmarks.measuring import CountedCalls, calls_in
from kvfill.core.fill import filler
from kvfill.core.fill.filler import Filler
from kvfill.core.fill.replay import spare, stitcher
from kvfill.core.vllm import compat
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.recorder import recorded_layers
from kvfill.core.vllm.worker import describe_cache
from kvfill.core.writer import Place, bus, gpu_kernel, torch_path, writer
from kvfill.errors import KVFillError
from tests.support import groups as kv
from tests.support.formats import FORMATS, case, with_modules
from tests.support.gpu import SimulatedGpu, WaitsForbidden
from tests.support.passages import Stitched
from tests.support.recordings import write_recording
from tests.support.replays import replay_on_rig
from tests.support.rig import Rig, make_config
from tests.support.tokens import prompt_of

PASSAGES = [prompt_of(length, length) for length in (100, 91, 120, 113)]
FLOATS = {"dtype": torch.float32}
STATE = kv.mamba(page_size_padded=2048)
# The stream has 88 KiB, and a file 24 to 33.
STREAM, FILE = 88 << 10, 36 << 10
# Room on the device for files and for the stream, and replay's own options.
PLACEMENTS = {
    "on the device": (1 << 20, 1 << 20, {}),
    "one file on the device": (STREAM + FILE, STREAM, {}),
    "half the stream on the device": (0, STREAM // 2, {}),
    "pinned": (0, 0, {}),
    "staged": (0, 0, {"pinned_mib": 0}),
}
IN_REACH = list(PLACEMENTS)[:-1]


@pytest.fixture
def stitched(tmp_path):
    return Stitched(tmp_path, [kv.attention(**FLOATS)], PASSAGES)


def filler_of(rig):
    return rig.worker._worker._filler


def places_in(rig):
    return Counter(filler_of(rig)._sources[0][0].files.places)


def scheduled(stitched, prompts, **options):
    """A rig, and the plans of its step."""
    rig = stitched.rig(num_blocks=sum(len(each) // 16 + 3 for each in prompts), **options)
    for prompt in prompts:
        rig.add(prompt)
    return rig, rig.scheduler.schedule().kv_connector_metadata.plans


def memory_after(stitched, prompts, **options):
    rig, plans = scheduled(stitched, prompts, **options)
    filler_of(rig).fill(plans)
    return rig.memory()


def recorded_bytes(stitched):
    layers = stitched.layers.values()
    return sum(layer.bytes_for(len(passage)) for layer in layers for passage in PASSAGES)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_bytes_are_the_same_wherever_the_recording_is_kept(placement, tmp_path, monkeypatch):
    groups = [kv.attention(**FLOATS), kv.window(60, **FLOATS), STATE]
    stitched = Stitched(
        tmp_path, groups if placement in ("pinned", "staged") else groups[:1], PASSAGES
    )
    prompts = [*PASSAGES, PASSAGES[0], *stitched.prompts(*[400] * 6)]
    expected = memory_after(stitched, prompts), memory_after(stitched, prompts, on_miss="tile")
    *sizes, options = PLACEMENTS[placement]
    SimulatedGpu(monkeypatch, *sizes)
    monkeypatch.setattr(stitcher, "SLOTS_AT_ONCE", 40)
    assert torch.equal(memory_after(stitched, prompts, **options), expected[0])
    monkeypatch.setattr(filler, "ENTRIES_PER_LAUNCH", 100)
    assert torch.equal(memory_after(stitched, prompts, **options), expected[0])
    assert torch.equal(memory_after(stitched, prompts, **options, on_miss="tile"), expected[1])


@pytest.mark.parametrize("name", [case(name) for name in FORMATS])
def test_in_every_format_the_kernel_or_the_bus_changes_no_value(name, tmp_path, monkeypatch):
    cache_dtype, group, _, error, layouts, _ = FORMATS[name]
    stitched = Stitched(tmp_path, [group()], PASSAGES, cache_dtype=cache_dtype, layout=layouts[-1])
    prompts = stitched.prompts(300, 611)

    def values():
        rig, plans = scheduled(stitched, prompts)
        filler_of(rig).fill(plans)
        layer = rig.worker._groups[0].layers[1]
        pages = layer.view[rig.worker._groups[0].pages_of(torch.tensor(plans[0].block_ids))]
        return layer.page_format.decode(pages.reshape(-1, *layer.page_format.page_shape))

    with monkeypatch.context() as patch:
        patch.setattr(writer, "proven_mover", lambda device, layout: None)
        by_torch = values()
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr(stitcher, "REPACKED_BYTES", 1)
    difference = (values() - by_torch).abs()
    # A fused multiply-add can tip a rounding the other way.
    assert difference.max() <= 2 * error * by_torch.abs().max() + 1e-6
    assert (difference > 1e-6).float().mean() < 0.001


@pytest.mark.parametrize(
    ("group", "cache_dtype"),
    [
        (kv.attention(dtype=torch.float32), "auto"),
        (kv.attention(dtype=torch.float16), "auto"),
        (kv.mla(), "auto"),
        (with_modules(kv.attention(), "CPU_ATTN", isa="vec"), "auto"),
        *((FORMATS[n].group(), FORMATS[n].cache_dtype) for n in ("fp8", "fp8_e5m2", "ds_mla")),
    ],
    ids=["fp32", "fp16", "mla", "transposed", "fp8", "fp8_e5m2", "ds_mla"],
)
def test_the_kernel_takes_these_pages(group, cache_dtype, tmp_path):
    stitched = Stitched(tmp_path, [group], PASSAGES, cache_dtype=cache_dtype)
    rig, plans = scheduled(stitched, stitched.prompts(300))
    before = filler_of(rig).writer.launches
    filler_of(rig).fill(plans)
    assert filler_of(rig).writer.launches - before == 2  # With torch in between, it takes 3.


@pytest.mark.parametrize("placement", IN_REACH)
def test_256_requests_take_the_launches_and_torch_calls_of_one(placement, stitched, monkeypatch):
    SimulatedGpu(monkeypatch, *PLACEMENTS[placement][:2])
    costs = []
    for count in (1, 256):
        rig, plans = scheduled(stitched, stitched.prompts(*[1024] * count))
        before = filler_of(rig).writer.launches
        calls = calls_in(partial(filler_of(rig).fill, plans))
        costs.append((filler_of(rig).writer.launches - before, calls))
    assert costs[0] == costs[1]
    assert costs[0][0] <= 2


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_passage_crosses_the_bus_at_most_once_a_step(hybrid, placement, tmp_path, monkeypatch):
    stitched = Stitched(tmp_path, [kv.attention(**FLOATS), *[STATE] * hybrid], PASSAGES)
    *sizes, options = PLACEMENTS[placement]
    gpu = SimulatedGpu(monkeypatch, *sizes)
    rig, plans = scheduled(stitched, stitched.prompts(*[1024] * 256), **options)
    gpu.crossed = 0
    filler_of(rig).fill(plans)
    assert gpu.crossed <= recorded_bytes(stitched)
    assert bool(gpu.crossed) == (placement != "on the device")


def test_a_recorded_prompt_crosses_it_once_for_all_its_requests(stitched, monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    rig, plans = scheduled(stitched, PASSAGES * 8)
    gpu.crossed, before = 0, filler_of(rig).writer.launches
    filler_of(rig).fill(plans)
    assert (gpu.crossed, filler_of(rig).writer.launches - before) == (recorded_bytes(stitched), 1)


def test_the_triton_kernels_give_the_cpus_values_and_load_no_pinned_byte_twice(
    stitched, monkeypatch
):
    prompts = stitched.prompts(*[200] * 5)
    steps = [(each, memory_after(stitched, each)) for each in (prompts, PASSAGES[:1] * 3)]
    gpu = SimulatedGpu(monkeypatch, for_stream=STREAM // 2)
    loaded = gpu.use_triton()
    for each, expected in steps:
        gpu.pinned.clear()
        rig, plans = scheduled(stitched, each)
        (block,) = (one for one in gpu.pinned if len(one) > 64 << 10)
        loaded.clear()
        gpu.crossed = 0
        filler_of(rig).fill(plans)
        found, wanted = rig.memory().view(torch.float32), expected.view(torch.float32)
        torch.testing.assert_close(found, wanted, equal_nan=True)
        offsets = np.concatenate(loaded) - block.data_ptr()
        crossed = offsets[(offsets >= 0) & (offsets < len(block))]
        assert len(np.unique(crossed)) == len(crossed) == gpu.crossed > 0


def test_no_temporary_grows_with_the_step(stitched, monkeypatch):
    monkeypatch.setattr(filler, "ENTRIES_PER_LAUNCH", 1 << 12)
    peaks = []
    for count in (64, 256):
        rig, plans = scheduled(stitched, stitched.prompts(*[1024] * count))
        calls_in(partial(filler_of(rig).fill, plans))  # The first count imports much.
        tracemalloc.start()  # It sees numpy's arrays.
        with CountedCalls() as of_torch:
            filler_of(rig).fill(plans)
        peaks.append(np.array([tracemalloc.get_traced_memory()[1], of_torch.largest_bytes]))
        tracemalloc.stop()
    assert (peaks[0] > 0).all()
    assert (peaks[1] < 1.25 * peaks[0]).all()


def steps_on_the_meta_device(rig, plans, gpu):
    """Returns how many copies the step made to the device. Only the launch itself is left out."""
    from kvfill.core.writer import gpu_moves

    class Unlaunched:
        def __getitem__(self, grid):
            return lambda *arguments, **constants: None

    groups = [
        replace(group, layers=[replace(one, view=one.view.to("meta")) for one in group.layers])
        for group in rig.worker._groups
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_kernel, "copy_pages", Unlaunched())
        patch.setattr(gpu_moves, "move_tokens", Unlaunched())
        gpu.use(gpu_kernel.write, lambda device, layout: gpu_moves.move)
        filling = Filler(rig.worker._config.strategy, groups, describe_cache(rig.config, groups))
        with WaitsForbidden(gpu) as check:
            filling.fill(plans)
    return check.uploads


@pytest.mark.parametrize("name", [case(name) for name in FORMATS])
def test_a_stitched_step_never_waits_and_copies_nothing_pageable(name, tmp_path, monkeypatch):
    cache_dtype, group, _, _, layouts, _ = FORMATS[name]
    stitched = Stitched(tmp_path, [group()], PASSAGES, cache_dtype=cache_dtype, layout=layouts[0])
    rig, plans = scheduled(stitched, [PASSAGES[0], *stitched.prompts(300, 611)])
    gpu = SimulatedGpu(monkeypatch, for_stream=1 << 30)
    assert steps_on_the_meta_device(rig, plans, gpu) >= 2


@pytest.mark.parametrize("strategy", ["constant", "random", "tests.support.plugins:PatternedBank"])
def test_a_step_from_a_bank_copies_only_its_table(strategy, monkeypatch):
    rig = Rig([kv.attention(), kv.mamba()], {"strategy": strategy})
    rig.add(100)
    plans = rig.scheduler.schedule().kv_connector_metadata.plans
    assert steps_on_the_meta_device(rig, plans, SimulatedGpu(monkeypatch)) == 1


def test_the_check_for_waiting_sees_what_vllms_would(monkeypatch):
    with WaitsForbidden(SimulatedGpu(monkeypatch)):
        assert bus.upload(torch.ones(3), torch.device("meta")).is_meta
        with pytest.raises(AssertionError, match="pageable"):
            torch.ones(3).to("meta", non_blocking=True)
        with pytest.raises(AssertionError, match="waits"):
            bus.host_bytes(3, bus.HOST).to("meta")


def replaying(tmp_path, **options):
    """Of eight prompts, each of 300 KiB."""
    prompts = [prompt_of(2400, seed) for seed in range(8)]
    return Rig(extra=replay_on_rig(tmp_path, prompts=prompts, **options), num_blocks=200), prompts


@pytest.mark.parametrize(("mib", "pinned"), [(0, 0), (1, 3), (2, 6), (3, 6), (4, 8)])
def test_no_more_is_pinned_than_the_option_allows(mib, pinned, tmp_path, monkeypatch, log):
    SimulatedGpu(monkeypatch)
    rig, _ = replaying(tmp_path, pinned_mib=mib)
    assert places_in(rig) == +Counter({Place.PINNED: pinned, Place.PAGEABLE: 8 - pinned})
    assert any(f"{pinned} in pinned host memory" in line for line in log)


def test_the_first_files_are_on_the_device_and_the_next_pinned(tmp_path, monkeypatch):
    SimulatedGpu(monkeypatch, for_files=1 << 30)
    rig, _ = replaying(tmp_path, bank_mib=1, pinned_mib=1)
    assert places_in(rig) == {Place.DEVICE: 3, Place.PINNED: 3, Place.PAGEABLE: 2}


@pytest.mark.parametrize(
    ("container", "parallel", "pinned_gib", "threads"),
    [
        (None, {}, 16, 16),
        (10 << 30, {}, 2, 16),
        (1 << 40, {"world_size": 4}, 4, 4),
        (None, {"world_size": 2, "data_parallel_size_local": 16}, 0.5, 1),
    ],
)
def test_a_worker_keeps_to_its_share_of_a_container(
    container, parallel, pinned_gib, threads, monkeypatch
):
    config = make_config()
    vars(config.parallel_config).update(parallel)
    of_96_gib = {"SC_PHYS_PAGES": 24 << 20, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(spare.os, "sysconf", of_96_gib.get)
    monkeypatch.setattr(compat, "get_cgroup_memory_limit", lambda: container)
    monkeypatch.setattr(compat, "available_cpu_count", lambda: 16)
    monkeypatch.setattr(compat, "_gpus_on_host", lambda: 1)
    found = compat.spare_resources(config)
    assert (found.for_pinning(1 << 40) / 2**30, found.threads) == (pinned_gib, threads)


def test_eight_ranks_of_a_dense_model_pin_a_quarter_of_the_machine(monkeypatch):
    config = make_config()
    vars(config.parallel_config).update(data_parallel_size=8, data_parallel_size_local=8)
    config.parallel_config.reconfigure_for_independent_dp_rank()  # as each engine does
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 8)
    monkeypatch.setattr(compat, "get_cgroup_memory_limit", lambda: 16 << 30)
    assert 8 * compat.spare_resources(config).for_pinning(4 << 30) == 4 << 30


def test_two_strategies_on_one_worker_share_what_it_may_pin(tmp_path, monkeypatch):
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr(compat, "get_cgroup_memory_limit", lambda: 12 << 20)
    monkeypatch.setattr(compat, "_gpus_on_host", lambda: 1)
    rig, _ = replaying(tmp_path)
    groups = rig.worker._groups
    cache = describe_cache(rig.config, groups)
    second = Filler(rig.worker._config.strategy, groups, cache, rig.worker._spare)
    assert places_in(rig)[Place.PINNED] == 6
    assert Counter(second._sources[0][0].files.places)[Place.PINNED] == 3


def test_nothing_is_copied_where_there_is_no_bus(tmp_path):
    assert places_in(replaying(tmp_path)[0]) == {Place.PAGEABLE: 8}


def test_a_recording_that_cannot_be_pinned_is_staged(tmp_path, monkeypatch, log):
    SimulatedGpu(monkeypatch)
    allocate = bus.host_bytes

    def scarce(size, device):
        if size > 1 << 20:
            raise RuntimeError("out of memory")
        return allocate(size, device)

    monkeypatch.setattr(bus, "host_bytes", scarce)
    assert places_in(replaying(tmp_path)[0]) == {Place.PAGEABLE: 8}
    assert any("could not be pinned" in line and "out of memory" in line for line in log)


def test_a_pinned_file_that_changes_late_still_stops_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("kvfill.core.recording.replay.watch._lease", lambda descriptor: False)
    SimulatedGpu(monkeypatch)
    rig, prompts = replaying(tmp_path)
    rig.add(prompts[0])
    output = rig.scheduler.schedule()
    for path in tmp_path.glob("pages/*"):
        path.write_bytes(b"")
    with pytest.raises(KVFillError, match="has changed"):
        rig.load(output)


def test_without_any_kernel_the_values_are_the_same(stitched, monkeypatch):
    prompts = [PASSAGES[0], *stitched.prompts(300, 333)]
    expected = memory_after(stitched, prompts).view(torch.float32)
    SimulatedGpu(monkeypatch, for_stream=STREAM // 2).use(torch_path.write, lambda *_: None)
    found = memory_after(stitched, prompts).view(torch.float32)
    torch.testing.assert_close(found, expected, equal_nan=True)


def room_on_80_gib(monkeypatch, cache, free, cached=0, barred=0):
    """In GiB: what the driver has free, torch's unused blocks, and what vLLM bars torch from."""
    allocated = 10 << 30
    reserved = allocated + int(cached * 2**30)
    fraction = (reserved / 2**30 + free - barred) / 80 if barred else 1.0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free * 2**30), 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: allocated)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: fraction)
    config = make_config()
    for name, value in cache.items():
        setattr(config.cache_config, name, value)
    return compat.spare_resources(config)


CUDA = torch.device("cuda:0")
WHOLE_DEVICE = {"gpu_memory_utilization": 1.0}


@pytest.mark.parametrize(
    ("cache", "memory", "for_files", "for_stream"),
    [
        ({"gpu_memory_utilization": 0.9}, [20], 4, 4),
        ({"gpu_memory_utilization": 0.9}, [12], 3, 3),
        ({"gpu_memory_utilization": 0.9}, [4, 8], 3, 3),
        ({"gpu_memory_utilization": 0.995}, [6], 0.2, 0.25),
        ({"kv_cache_memory_bytes": 1 << 30}, [40], 10, 10),
        ({}, [20], 3.2, 3.2),
        (WHOLE_DEVICE, [2.1, 0, 0.5], 0, 0.25),
        (WHOLE_DEVICE, [0.75, 0, 0.5], 0, 0.125),
        (WHOLE_DEVICE, [0.5, 1, 0.5], 0, 0.25),
        pytest.param(
            {"enable_extensible_kv_cache": True},
            [1, 0, 0.5],
            0,
            0.25,
            marks=pytest.mark.latest_only,
        ),
    ],
)
def test_the_bank_stays_out_of_vllms_budget(cache, memory, for_files, for_stream, monkeypatch):
    found = room_on_80_gib(monkeypatch, cache, *memory)
    sizes = found.for_files(CUDA) / 2**30, found.for_stream(CUDA) / 2**30
    assert sizes == pytest.approx((for_files, for_stream))


@pytest.mark.latest_only
def test_the_stream_takes_half_of_torchs_share_of_the_least_margin():
    from vllm.v1.worker import extensible_kv_cache as cache

    share = cache.KV_CACHE_MARGIN_FLOOR_BYTES - cache.KV_CACHE_NON_TORCH_RESERVE_BYTES
    assert share // 2 == spare.FROM_MARGIN_BYTES


def test_two_strategies_on_one_worker_share_the_margin(monkeypatch):
    found = room_on_80_gib(monkeypatch, WHOLE_DEVICE, 4)
    found.take(CUDA, 200 << 20)
    assert found.for_stream(CUDA) == 56 << 20


def test_on_vllms_defaults_only_the_last_passage_crosses_the_bus(tmp_path, monkeypatch):
    """With Llama 3.1 8B's 128 KiB for a token, and the least margin that vLLM leaves to torch."""
    token_bytes, passages = 128 << 10, [prompt_of(257, seed) for seed in range(12)]
    groups = [kv.attention(layers=1, num_kv_heads=256, head_size=128)]
    rig = Rig(groups, num_blocks=2)
    write_recording(tmp_path, passages, [recorded_layers(rig.worker._groups)], identity(rig.config))
    room = room_on_80_gib(monkeypatch, WHOLE_DEVICE, 1, 0, 0.5).for_stream(CUDA)
    gpu = SimulatedGpu(monkeypatch, for_stream=room)
    strategy = {"name": "replay", "path": str(tmp_path), "on_miss": "stitch", "verify": False}
    rig = Rig(groups, {"strategy": strategy}, num_blocks=260)
    rig.add(4096)
    gpu.crossed = 0
    rig.step()
    assert gpu.crossed <= 256 * token_bytes
