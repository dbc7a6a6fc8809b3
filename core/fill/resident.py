"""Keeps a recording's first files on the device, so that only the others are staged."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Buffers, Targets, Transfer

# Half of the least that vLLM keeps free beyond its steps' peak, where it takes a whole device.
FROM_MARGIN_BYTES = 512 << 20


@dataclass(frozen=True)
class DeviceRoom:
    """Device memory for what replay keeps. vLLM drew up its budget before the connector existed."""

    unbudgeted_share: float = 1.0

    def for_files(self, device: torch.device) -> int:
        """Half of what vLLM leaves alone. Of what is free now, its graphs and steps need most."""
        free, total = _free_and_total(device)
        return min(free // 4, int(total * self.unbudgeted_share / 2))

    def for_stream(self, device: torch.device) -> int:
        """Nearly every stitched byte is read from it, so it may take of vLLM's margin too."""
        free, _ = _free_and_total(device)
        return max(self.for_files(device), min(free * 2 // 3, FROM_MARGIN_BYTES))


def _free_and_total(device: torch.device) -> tuple[int, int]:
    return torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)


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
