"""Decides where a recording is kept: on a GPU, in pinned host memory, or only in its files.

The streams that stitched contexts are copied from come first, and then whole prompts, in order.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvfill.core.fill.replay.spare import SpareResources
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Buffers, Ints, Place, bus
from kvfill.log import logger

# Of each piece of the pinned block.
ALIGNMENT = 256


class StreamSize(NamedTuple):
    pages: int
    row_bytes: int  # of one page in every layer


class Resident(NamedTuple):
    files: Buffers
    # Each stream's memory, yet to be written: its first pages on the device, the rest on the host.
    streams: list[Buffers]


def make_resident(
    recorded: RawPages, streams: Sequence[StreamSize], device: torch.device, spare: SpareResources
) -> Resident:
    stream_room = spare.for_stream(device)
    if device == bus.HOST and not bus.reaches(device):
        stream_room = sum(pages * row_bytes for pages, row_bytes in streams)
    near: list[int] = []  # each stream's bytes on the device
    far: list[int] = []  # and on the host
    for pages, row_bytes in streams:
        near.append(min(pages, (stream_room - sum(near)) // row_bytes) * row_bytes)
        far.append(pages * row_bytes - near[-1])

    num_prompts = len(recorded.manifest.prompts)
    file_sizes = np.array([len(file) for file in recorded.files])
    # A prompt has a file for each rank that holds some of this rank's pages.
    prompt_sizes = _aligned(file_sizes).reshape(-1, num_prompts).sum(0)
    device_room = min(spare.for_files(device), recorded.budget.on_device - sum(far)) - sum(near)
    on_device = _fitting(prompt_sizes, device_room)
    spare.take(device, sum(near) + int(prompt_sizes[:on_device].sum()))

    wanted = np.concatenate([_aligned(np.array(far, np.int64)), prompt_sizes[on_device:]])
    count = (
        _fitting(wanted, spare.for_pinning(recorded.budget.pinned)) if bus.reaches(device) else 0
    )
    if (block := _pin(int(wanted[:count].sum()), device)) is None:
        count, block = 0, torch.empty(0, dtype=torch.uint8)
    spare.take_pinned(len(block))
    pinned_prompts = max(0, count - len(streams))
    file_places = [Place.DEVICE] * on_device + [Place.PINNED] * pinned_prompts
    file_places += [Place.PAGEABLE] * (num_prompts - len(file_places))
    stream_places = [Place.PINNED if at < count else Place.PAGEABLE for at in range(len(streams))]
    if bus.reaches(device):
        _report(device, Counter(file_places), sum(near), sum(far), len(block))

    file_places *= len(recorded.files) // num_prompts
    placed = zip([*far, *file_sizes.tolist()], stream_places + file_places, strict=True)
    pieces = _pieces(block, [size for size, place in placed if place is Place.PINNED])
    memories = []
    for near_bytes, far_bytes, place in zip(near, far, stream_places, strict=True):
        first = torch.empty(near_bytes, dtype=torch.uint8, device=device)
        rest = next(pieces) if place is Place.PINNED else torch.empty(far_bytes, dtype=torch.uint8)
        memories.append(Buffers([first, rest], [Place.DEVICE, place]))
    files = list(recorded.files)
    for index, place in enumerate(file_places):
        if place is Place.DEVICE:
            files[index] = files[index].to(device, copy=True)
        elif place is Place.PINNED:
            files[index] = next(pieces).copy_(files[index])
    return Resident(Buffers(files, file_places), memories)


def _fitting(sizes: Ints, room: int) -> int:
    return int((sizes.cumsum() <= room).sum())


def _aligned(sizes: Ints) -> Ints:
    return -(-sizes // ALIGNMENT) * ALIGNMENT


def _pin(size: int, device: torch.device) -> torch.Tensor | None:
    try:
        return bus.host_bytes(size, device)
    except RuntimeError as error:
        logger.warning(
            "%d MiB of host memory could not be pinned for the recording (%s), so its pages are "
            "staged, which is slower. Lower replay's pinned_mib.",
            size >> 20,
            error,
        )
        return None


def _pieces(block: torch.Tensor, sizes: Sequence[int]) -> Iterator[torch.Tensor]:
    padded = _aligned(np.array(sizes, np.int64))
    starts = (padded.cumsum() - padded).tolist()
    return (block[start : start + size] for start, size in zip(starts, sizes, strict=True))


def _report(
    device: torch.device, prompts: Counter[Place], near: int, far: int, pinned: int
) -> None:
    logger.info(
        "Of the recorded prompts, %d are kept on %s and %d in pinned host memory, of which %d MiB "
        "is used. %d are read from their files, which is slower: raise replay's pinned_mib to "
        "keep more.",
        prompts[Place.DEVICE],
        device,
        prompts[Place.PINNED],
        pinned >> 20,
        prompts[Place.PAGEABLE],
    )
    if far:
        logger.info(
            "The device has room for %d of the %d MiB that stitched contexts are copied from. The "
            "rest is read from the host, unless a lower --gpu-memory-utilization makes room.",
            near >> 20,
            (near + far) >> 20,
        )
