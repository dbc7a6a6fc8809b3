"""Time, memory and torch calls. Needs only torch."""

import ctypes
import gc
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class CountedCalls(TorchDispatchMode):
    calls = largest_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.largest_bytes = max(self.largest_bytes, result.nbytes)
        return result


def calls_in(step):
    with CountedCalls() as counted:
        step()
    return counted.calls


def median_seconds(steps, repeats, device):
    """Each step's median wall time, until the device is done. They take turns, to share noise."""
    finish = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times = {name: [] for name in steps}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            finish()
            started = time.perf_counter()
            step()
            finish()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def with_peak_mib(action, device):
    """The action's result, and the most memory that it added. Mapped files do not count."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return action(), (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mib("VmRSS") - _status_mib("RssFile")
    return action(), max(0.0, _status_mib("VmHWM") - _status_mib("RssFile") - before)


def with_sampled_peak_mib(action):
    """For an action that unmaps its files again, which the kernel's own peak would count."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = peak = _status_mib("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while not wait([running], timeout=0.005).done:
            peak = max(peak, _status_mib("RssAnon"))
    return running.result(), peak - before


def _status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_headings(*headings):
    print_row(*headings)
    print("|" + "---|" * len(headings))
