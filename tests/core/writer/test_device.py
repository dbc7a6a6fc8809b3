"""What `make gpu-check` runs, so it may import only torch, Triton, numba and pytest.

A test that takes `device` can be rehearsed under Triton's interpreter. One that takes `gpu` cannot.
"""

import os

import pytest
import torch

from kvfill.core.fill.stopwatch import Stopwatch
from kvfill.core.writer import Writer, cpu_kernel, gpu_kernel, torch_path, writer
from kvfill.core.writer.staging import Stager
from tests.support.transfers import (
    assert_same_as_torch,
    assert_writes_past_4_gib,
    random_step,
)

pytestmark = pytest.mark.gpu

# About a second: the host gets far ahead of the device in that time.
BUSY_CYCLES = 2 * 10**9


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return torch.device("cuda:0")


@pytest.fixture
def device(request):
    if os.environ.get("TRITON_INTERPRET") == "1":
        return writer.HOST
    return request.getfixturevalue("gpu")


def seeds_for(device):
    return range(200 if device.type == "cuda" else 25)


def write_staged(transfers, after_allocating=lambda: None):
    """Through slots so small that they are reused many times."""
    for transfer in transfers:
        slot_bytes = int(transfer.targets.page_bytes.max())
        stager = Stager(transfer.targets.device, cpu_kernel.write, slot_bytes)
        after_allocating()
        for piece in stager.stage(transfer):
            gpu_kernel.write([piece])


def test_the_kernel_writes_what_the_torch_path_does(device):
    for seed in seeds_for(device):
        assert_same_as_torch(gpu_kernel.write, seed, device, device)


def test_the_kernel_writes_past_4_gib(device):
    assert_writes_past_4_gib(gpu_kernel.write, device)


def test_the_kernel_passes_the_trial_at_startup(device):
    expected = writer._trial(torch_path.write, device)
    assert torch.equal(writer._trial(gpu_kernel.write, device), expected)


def test_the_writer_chooses_both_kernels(gpu):
    assert writer.proven_kernel(gpu) is gpu_kernel.write
    assert writer.proven_kernel(writer.HOST) is cpu_kernel.write


def test_a_write_does_not_wait_for_the_device(gpu):
    _, transfers = random_step(0, gpu, gpu)
    write = Writer([each.targets for each in transfers], from_host=False).write
    write(transfers)  # The first allocation of pinned memory may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    idle = torch.cuda.current_stream().record_event()
    write(transfers)
    assert not idle.query()


def test_staging_writes_what_the_torch_path_does(device):
    for seed in seeds_for(device)[::5]:
        assert_same_as_torch(write_staged, seed, device)


def test_staging_keeps_a_pinned_slot_until_a_busy_device_has_read_it(gpu):
    def write(transfers):
        write_staged(transfers, lambda: torch.cuda._sleep(BUSY_CYCLES // 10))

    for seed in range(10):
        assert_same_as_torch(write, seed, gpu)


def test_the_writer_stages_pages_from_the_host(gpu):
    def write(transfers):
        Writer([each.targets for each in transfers], from_host=True).write(transfers)

    for seed in seeds_for(gpu):
        assert_same_as_torch(write, seed, gpu)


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
