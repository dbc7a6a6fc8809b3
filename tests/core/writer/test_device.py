"""What `make gpu-check` runs, so it may import only torch, Triton, numba and pytest.

A test that takes `device` can be rehearsed under Triton's interpreter. One that takes `gpu` cannot.
"""

import os
from contextlib import contextmanager

import pytest
import torch

from kvfill.core.fill.stopwatch import Stopwatch
from kvfill.core.writer import (
    TokenLayout,
    Writer,
    bus,
    cpu_kernel,
    gpu_kernel,
    gpu_moves,
    torch_path,
    trials,
    writer,
)
from kvfill.core.writer.moves import KEY_TYPES
from tests.support.transfers import (
    EVERYWHERE,
    assert_keeps_every_value,
    assert_moves_as_torch,
    assert_same_as_torch,
    assert_writes_past_4_gib,
    random_layout,
    random_moves,
    random_step,
)

pytestmark = pytest.mark.gpu

# About a second: the host gets far ahead of the device in that time.
BUSY_CYCLES = 2 * 10**9
LLAMA = TokenLayout(2, 16, 256, torch.bfloat16, pairs=64)
MLA = TokenLayout(1, 64, 576, torch.float8_e4m3fn, first=512, pairs=32, halves=False)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return torch.device("cuda:0")


@pytest.fixture
def device(request, monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        return request.getfixturevalue("gpu")
    # The writer then treats the host as it would a GPU.
    monkeypatch.setattr(bus, "reaches", lambda device: True)
    monkeypatch.setattr(writer, "proven_kernel", lambda device: gpu_kernel.write)
    monkeypatch.setattr(writer, "proven_mover", lambda device, layout: gpu_moves.move)
    return bus.HOST


@pytest.fixture
def small_slots(monkeypatch):
    """Of one page, so that they are reused many times."""
    monkeypatch.setattr(writer, "SLOT_BYTES", 1)


def seeds_for(device):
    return range(200 if device.type == "cuda" else 25)


def writer_for(work):
    made = Writer([each.targets for each in work], from_host=True)
    for each in work:
        assert not hasattr(each, "layout") or made.prepare_moves(each.targets, each.layout)
    return made


def write(work, after_allocating=lambda: None):
    made = writer_for(work)
    after_allocating()
    made.write(work)
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # The slots go with the writer.


@contextmanager
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_kernel_writes_what_the_torch_path_does(device):
    for seed in seeds_for(device):
        assert_same_as_torch(gpu_kernel.write, seed, device)


def test_the_stitching_kernel_writes_what_the_torch_path_does(device):
    for seed in range(36 if device.type == "cuda" else 18):  # A GPU compiles each layout.
        assert_moves_as_torch(gpu_moves.move, seed, random_layout(seed), device)


def test_the_stitching_kernel_rounds_every_value_as_torch_does(device):
    for dtype in KEY_TYPES[1:]:
        assert_keeps_every_value(gpu_moves.move, dtype, device)


def test_the_kernels_write_past_4_gib(device):
    assert_writes_past_4_gib(gpu_kernel.write, gpu_moves.move, device)


def test_the_kernels_pass_their_trials_at_startup(device):
    expected = trials.copy_trial(torch_path.write, bus.HOST)
    assert torch.equal(trials.copy_trial(gpu_kernel.write, device), expected)
    for layout in (LLAMA, MLA):
        expected = trials.move_trial(torch_path.move, layout, bus.HOST)
        assert torch.equal(trials.move_trial(gpu_moves.move, layout, device), expected)


def test_the_writer_chooses_the_kernels(gpu):
    assert trials.proven_kernel(gpu) is gpu_kernel.write
    assert trials.proven_mover(gpu, LLAMA) is gpu_moves.move
    assert trials.proven_kernel(bus.HOST) is cpu_kernel.write


def test_a_write_from_the_device_or_pinned_memory_does_not_wait(gpu):
    work = [each for seed in range(8) for each in random_step(seed, gpu)[1]]
    work.append(random_moves(0, LLAMA, gpu)[1])
    made = writer_for(work)
    made.write(work)  # The first allocation of pinned memory may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    idle = torch.cuda.current_stream().record_event()
    with syncs_raise():
        made.write(work)
    assert not idle.query()
    torch.cuda.synchronize()


def test_staging_writes_what_the_torch_path_does(device, small_slots):
    for seed in seeds_for(device)[::3]:
        assert_same_as_torch(write, seed, device, EVERYWHERE)
    for seed in range(3):
        assert_moves_as_torch(lambda moves: write([moves]), seed, LLAMA, device, EVERYWHERE)


def test_staging_keeps_a_pinned_slot_until_a_busy_device_has_read_it(gpu, small_slots):
    def write_when_busy(work):
        write(work, lambda: torch.cuda._sleep(BUSY_CYCLES // 10))

    for seed in range(20):
        assert_same_as_torch(write_when_busy, seed, gpu, EVERYWHERE[-1:])


def test_event_timing_counts_the_devices_work_once_it_is_done(gpu):
    stopwatch = Stopwatch(on_gpu=True)
    before, start, stop, after = (torch.cuda.Event(enable_timing=True) for _ in range(4))
    before.record()
    with stopwatch.timing():
        start.record()
        torch.cuda._sleep(BUSY_CYCLES)
        stop.record()
    after.record()
    assert stopwatch.take() == 0
    after.synchronize()
    assert 0 < start.elapsed_time(stop) <= stopwatch.take() * 1000 <= before.elapsed_time(after)
    assert stopwatch.take() == 0
