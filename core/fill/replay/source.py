"""The source for a recording's pages: exact, tiled and stitched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from kvfill.core.cache.resolver import CacheLayer, ResolvedGroup
from kvfill.core.fill.plan import GroupPlan, PlannedPages
from kvfill.core.fill.replay.passages import PassagePages, stream_size
from kvfill.core.fill.replay.resident import make_resident
from kvfill.core.fill.replay.spare import SpareResources
from kvfill.core.fill.replay.stitcher import Stitcher
from kvfill.core.fill.sources import Source
from kvfill.core.recording.replay.raw_pages import RawPages
from kvfill.core.writer import Buffers, Place, Targets, Transfer, Work, Writer, bus

PAGE_BITS = 32


class ReplaySource(Source):
    """A plan's keys are the indices of recorded prompts, or describe stitched contexts."""

    def __init__(
        self,
        recorded: RawPages,
        files: Buffers,
        layers: Sequence[CacheLayer],
        stitchers: Sequence[Stitcher],
    ) -> None:
        self.targets = Targets([layer.view for layer in layers])
        self._recorded, self.files, self._stitchers = recorded, files, stitchers
        self._names = [layer.name for layer in layers]
        self._crosses_bus = bus.reaches(self.targets.device) and set(files.places) != {Place.DEVICE}

    def entries_per_page(self, plan: GroupPlan) -> int:
        stitched = self._stitchers and plan.fidelity == "stitched"
        return 2 if stitched else len(self.targets) + 1

    def work(self, plan: GroupPlan, pages: PlannedPages) -> Iterator[Work]:
        recorded, prompts = self._recorded, pages.keys
        if plan.fidelity == "stitched" and recorded.stitching:
            keys, of_page = np.unique(pages.keys, return_inverse=True)
            stitches = recorded.stitching.stitches(keys)
            recorded.check_unchanged(self._names, stitches.passage)
            if self._stitchers:
                for stitcher in self._stitchers:
                    yield from stitcher.work(pages.rows, pages.positions, stitches.at(of_page))
                return
            prompts = stitches.passage[of_page]  # A recurrent state is the last passage's.
        else:
            recorded.check_unchanged(self._names, prompts)
        tiled = plan.fidelity == "tiled"
        # A group's layers have the same pages.
        stored = recorded.stored_pages(self._names[0], prompts, pages.positions, tiled)
        sources = None
        if self._crosses_bus:  # Each page then does so once.
            distinct, sources = np.unique(prompts << PAGE_BITS | stored, return_inverse=True)
            prompts, stored = np.divmod(distinct, 1 << PAGE_BITS)
        located = recorded.locate(self._names, prompts, stored)
        yield Transfer(self.targets, pages.rows, self.files, *located, sources=sources)


def replay_sources(
    recorded: RawPages, groups: Sequence[ResolvedGroup], writer: Writer, spare: SpareResources
) -> dict[int, ReplaySource]:
    sources = {}
    for device in dict.fromkeys(group.layers[0].view.device for group in groups):
        here = [group for group in groups if group.layers[0].view.device == device]
        stitched = [(each.group, alike) for each in here for alike in _alike(each, recorded)]
        sizes = [stream_size(layers, recorded) for _, layers in stitched]
        files, streams = make_resident(recorded, sizes, device, spare)
        stitchers = defaultdict(list)
        for (group, layers), stream in zip(stitched, streams, strict=True):
            passages = PassagePages(layers, recorded, files, stream, writer)
            stitchers[group.index].append(Stitcher(group, passages, writer))
        for resolved in here:
            index = resolved.group.index
            sources[index] = ReplaySource(recorded, files, resolved.layers, stitchers[index])
    return sources


def _alike(resolved: ResolvedGroup, recorded: RawPages) -> list[list[CacheLayer]]:
    """The layers to stitch, in sets that have the same pages and the same rotary rule."""
    if not (recorded.stitching and resolved.group.is_positional):
        return []
    alike = defaultdict(list)
    for layer in resolved.layers:
        rule = recorded.manifest.rotary_rules.get(layer.name)
        # A layer's own fp8 scales are not in its pages, and do not change how its keys turn.
        alike[layer.page_format.model_dump_json(exclude={"scales"}), id(rule)].append(layer)
    return list(alike.values())
