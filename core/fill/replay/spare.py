"""What replay may take of a worker's device and host.

vLLM drew up its budget before the connector existed.
"""

import os
from collections import Counter

import torch

# Where vLLM takes a whole device, it keeps a margin of 1 GiB or more beyond its steps' peak, and
# bars torch from 512 MiB of that. This is half of the least that it leaves to torch.
FROM_MARGIN_BYTES = 256 << 20
# Pinned memory cannot be reclaimed, so a worker pins at most one part in so many of its share.
PINNED_SHARE = 4


class SpareResources:
    """One for a worker, however many strategies it starts. By default the machine is its own."""

    def __init__(
        self,
        unbudgeted_share: float = 1.0,
        workers_on_host: int = 1,
        host_memory_limit: int | None = None,
        host_cpus: int | None = None,
    ) -> None:
        self._unbudgeted_share = unbudgeted_share
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._pinnable = min(memory, host_memory_limit or memory) // workers_on_host // PINNED_SHARE
        self.threads = max(1, (host_cpus or len(os.sched_getaffinity(0))) // workers_on_host)
        self._taken: Counter[torch.device] = Counter()

    def for_files(self, device: torch.device) -> int:
        """Half of what vLLM leaves alone. Of what is free now, its graphs and steps need most."""
        free, total = _free_and_total(device)
        unbudgeted = int(total * self._unbudgeted_share / 2) - self._taken[device]
        return max(0, min(free // 4, unbudgeted))

    def for_stream(self, device: torch.device) -> int:
        """Nearly every stitched byte is read from it, so it may take of vLLM's margin too."""
        free, _ = _free_and_total(device)
        return max(self.for_files(device), min(free // 2, FROM_MARGIN_BYTES - self._taken[device]))

    def for_pinning(self, most_bytes: int) -> int:
        """A power of 2, since torch rounds what it pins up to one."""
        return 1 << min(most_bytes, self._pinnable).bit_length() >> 1

    def take(self, device: torch.device, num_bytes: int) -> None:
        self._taken[device] += num_bytes

    def take_pinned(self, num_bytes: int) -> None:
        if num_bytes:
            self._pinnable -= 1 << (num_bytes - 1).bit_length()


def _free_and_total(device: torch.device) -> tuple[int, int]:
    """What torch could still allocate: its cached blocks too, but only up to vLLM's cap on it."""
    if device.type != "cuda":
        return 0, 0
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), cap)
    return max(0, reachable - torch.cuda.memory_allocated(device)), total
