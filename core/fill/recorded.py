"""The sources for a recording's pages: exact, tiled and stitched."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from kvfill.core.cache.resolver import CacheLayer, ResolvedGroup
from kvfill.core.fill.resident import DeviceRoom, RecordedFiles
from kvfill.core.fill.stitch import Stitcher
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Targets, Transfer, Writer
from kvfill.core.writer.writer import HOST
from kvfill.log import logger
from kvfill.plugins import Pages, RawStrategy
from kvfill.plugins.checks import blamed_on


class RecordedSource:
    """Copies what the strategy locates. Stitchers write the pages whose key is negative."""

    def __init__(
        self,
        strategy: RawStrategy,
        files: RecordedFiles,
        layers: Sequence[CacheLayer],
        stitchers: Sequence[Stitcher],
    ) -> None:
        self.targets = Targets([layer.view for layer in layers])
        self._strategy, self._files, self._stitchers = strategy, files, stitchers
        self._layers = [layer.layer for layer in layers]

    def transfers(self, rows: torch.Tensor, pages: Pages) -> Iterator[Transfer]:
        if self._stitchers:
            stitched = pages.keys < 0
            if bool(stitched.any()):
                for stitcher in self._stitchers:
                    stitcher.write(rows[stitched], pages[stitched])
                rows, pages = rows[~stitched], pages[~stitched]
        if not len(pages):
            return
        with blamed_on(self._strategy, "locate"):
            which, offsets = self._strategy.locate(self._layers, pages)
        yield from self._files.transfers(self.targets, rows, which, offsets)


def recorded_sources(
    strategy: RawStrategy,
    recorded: RawPages,
    groups: Sequence[ResolvedGroup],
    writer: Writer,
    room: DeviceRoom,
) -> dict[int, RecordedSource]:
    stitchers = {each.group.index: _stitchers(each, recorded, writer) for each in groups}
    # The stream has first call on the device's memory.
    stream_devices: dict[Stitcher, torch.device] = {}
    taken: Counter[torch.device] = Counter()
    for stitcher in (stitcher for of_group in stitchers.values() for stitcher in of_group):
        device = stitcher.targets.device
        fits = taken[device] + stitcher.stream_bytes <= room.for_stream(device)
        taken[device] += stitcher.stream_bytes * fits
        stream_devices[stitcher] = device if fits else HOST
    stream_bytes = sum(stitcher.stream_bytes for stitcher in stream_devices)
    if any(device != stitcher.targets.device for stitcher, device in stream_devices.items()):
        logger.warning(
            "the device has no room for the %d MiB of passages that stitched contexts are copied "
            "from, so they cross the bus for every request, which is slow. Lower replay's "
            "bank_mib, or --gpu-memory-utilization.",
            stream_bytes >> 20,
        )

    files: dict[torch.device, RecordedFiles] = {}
    sources = {}
    for resolved in groups:
        device, of_group = resolved.layers[0].view.device, stitchers[resolved.group.index]
        if device not in files:
            most_bytes = min(
                room.for_files(device) - taken[device], recorded.bank_bytes - stream_bytes
            )
            files[device] = RecordedFiles(recorded, device, most_bytes)
        for stitcher in of_group:
            stitcher.start(files[device], stream_devices[stitcher])
        sources[resolved.group.index] = RecordedSource(
            strategy, files[device], resolved.layers, of_group
        )
    for device in files.keys() - {HOST}:
        logger.info(
            "%d of %d recorded prompts are kept on %s, in %d MiB. Any others are staged, unless a "
            "lower --gpu-memory-utilization and a larger bank_mib make room.",
            files[device].num_resident,
            len(recorded.manifest.prompts),
            device,
            files[device].resident_bytes >> 20,
        )
    return sources


def _stitchers(resolved: ResolvedGroup, recorded: RawPages, writer: Writer) -> list[Stitcher]:
    """None for a recurrent state, which is the last passage's as it is."""
    if not (recorded.stitching and resolved.group.is_positional):
        return []
    alike = defaultdict(list)
    for layer in resolved.layers:
        rule = recorded.manifest.rotary_rules.get(layer.name)
        alike[layer.page_format.model_dump_json(), id(rule)].append(layer)
    return [
        Stitcher(resolved.group, layers, recorded, recorded.stitching, writer)
        for layers in alike.values()
    ]
