"""Keeps a recording's first files on the device, so that only the others are staged."""

from collections.abc import Callable, Iterator

import torch

from kvfill.core.recording.raw_pages import RawPages
from kvfill.core.writer import Buffers, Targets, Transfer


class DeviceRoom:
    """Device memory for what replay keeps. vLLM drew up its budget before the connector existed."""

    def __init__(self, spare_bytes: Callable[[torch.device], int]) -> None:
        self._spare_bytes = spare_bytes
        self._left: dict[torch.device, int] = {}

    def left(self, device: torch.device) -> int:
        if device not in self._left:
            self._left[device] = self._spare_bytes(device)
        return self._left[device]

    def take(self, device: torch.device, num_bytes: int) -> bool:
        fits = num_bytes <= self.left(device)
        self._left[device] -= num_bytes * fits
        return fits


def spare_bytes(device: torch.device, unbudgeted_share: float = 1.0) -> int:
    """Half of what vLLM leaves alone. Of what is free now, its graphs and steps need most."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return min(free // 4, int(total * unbudgeted_share / 2))


class RecordedFiles:
    """One rank's files, as the writer's buffers."""

    def __init__(self, pages: RawPages, device: torch.device, most_bytes: int) -> None:
        self._on_host = Buffers(pages)
        self._num_prompts = len(pages.manifest.prompts)
        # A prompt has a file for each rank that holds some of this rank's pages.
        sizes = self._on_host.sizes.view(-1, self._num_prompts).sum(0).cumsum(0)
        self.num_resident = int((sizes <= most_bytes).sum())
        self.resident_bytes = int(sizes[self.num_resident - 1]) if self.num_resident else 0
        if self.num_resident:
            absent = torch.empty(0, dtype=torch.uint8, device=device)
            self._on_device = Buffers(
                [
                    file.to(device, copy=True)
                    if index % self._num_prompts < self.num_resident
                    else absent
                    for index, file in enumerate(pages)
                ]
            )

    def transfers(
        self, targets: Targets, rows: torch.Tensor, which: torch.Tensor, offsets: torch.Tensor
    ) -> Iterator[Transfer]:
        which = torch.atleast_2d(which)
        if self.num_resident in (0, self._num_prompts):
            buffers = self._on_device if self.num_resident else self._on_host
            yield Transfer(targets, rows, buffers, which, offsets)
            return
        resident = which[0] % self._num_prompts < self.num_resident
        for buffers, chosen in ((self._on_device, resident), (self._on_host, ~resident)):
            if bool(chosen.any()):
                yield Transfer(targets, rows[chosen], buffers, which[:, chosen], offsets[:, chosen])
