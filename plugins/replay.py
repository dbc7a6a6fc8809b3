"""The base class of strategies that serve a recording, and what they can choose for a request."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field

from kvfill.core.cache.page_format import PageFormat
from kvfill.core.recording.manifest import RecordedPrompt
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.catalog import Catalog
from kvfill.core.recording.replay.raw_pages import Budget, RawPages
from kvfill.core.recording.replay.stitching import DEFAULT_BANK_MIB, Stitching
from kvfill.core.recording.replay.texts import Texts
from kvfill.errors import StrategyError
from kvfill.plugins.inputs import Cache, Fidelity, Offer, Request
from kvfill.plugins.strategy import Strategy, StrategyOptions


@dataclass(frozen=True)
class Exact:
    """The KV of a recorded prompt's first `tokens`. The engine computes the rest."""

    prompt_index: int
    tokens: int


@dataclass(frozen=True)
class Tiled:
    """A recorded prompt's full pages, repeated. By default the request's hash chooses it."""

    prompt_index: int | None = None


@dataclass(frozen=True)
class Stitched:
    """Recorded prompts, joined. The context ends with the first `tokens` of this one.

    The request's hash chooses what is left out.
    """

    prompt_index: int | None = None
    tokens: int | None = None


class BankOptions(StrategyOptions):
    bank_mib: int = Field(
        DEFAULT_BANK_MIB,
        ge=0,
        le=1 << 20,
        description="The most that a device keeps of the recording. Stitched contexts are "
        "copied from an eighth of it.",
    )
    pinned_mib: int = Field(
        4096,
        ge=0,
        le=1 << 24,
        description="The most host memory that each GPU worker pins for the rest of the "
        "recording. It is rounded down to a power of 2.",
    )


class ReplayStrategy(Strategy):
    """Subclass this and write `choose`. kvfill checks the recording, and moves its bytes."""

    class Options(BankOptions):
        path: str = Field(min_length=1, description="The recording's folder, on every node.")
        verify: bool = Field(True, description="Check every byte's checksum at start-up.")

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.reader = RecordingReader(Path(options.path).expanduser())
        """For kvfill's own use. A plugin reads a recording with `Recording`."""
        if not self.reader.manifest.prompts:
            raise StrategyError(f"the recording in {options.path} holds no prompt")

    def fidelities(self) -> set[Fidelity]:
        """Leave out what `choose` never returns: stitching takes memory and start-up time."""
        return {"exact", "tiled", "stitched"}

    def choose(self, request: Request) -> Exact | Tiled | Stitched | None:
        """What the request gets. With None, the engine computes it."""
        raise NotImplementedError("it must define choose()")

    def recorded_prefix(self, request: Request) -> Exact | None:
        """The longest start of the request that was recorded. KV with an adapter never was."""
        prefixes = self._catalog.prefixes
        found = None if request.adapter else prefixes.longest_prefix(request.prompt_bytes)
        return Exact(*found) if found else None

    def recorded_ending(self, request: Request) -> Stitched | None:
        """The longest recorded text that the request ends with, if this strategy stitches."""
        endings = self._catalog.endings
        found = endings.longest_ending(request.prompt_bytes) if endings else None
        return Stitched(*found) if found else None

    # The rest is between this class and the core. An offer's fidelity says what its key is.

    def start_scheduler(self) -> None:
        self._catalog = Catalog(self.reader, self._stitching, "tiled" in self.fidelities())

    def offer(self, request: Request) -> Offer:
        match self.choose(request):
            case None:
                return Offer(0)
            case Exact(index, tokens):
                self._check_cut(index, tokens, least=1)
                return Offer(tokens, "exact", index)
            case Tiled(index):
                index = self._catalog.tile_for(request.key) if index is None else index
                self._prompt(index)
                return Offer(request.fillable, "tiled", index)
            case Stitched(index, tokens):
                return Offer(request.fillable, "stitched", self._stitch(request, index, tokens))
            case other:
                raise StrategyError(f"choose() must give Exact, Tiled, Stitched or None: {other!r}")

    def hold(self, offer: Offer) -> AbstractContextManager[object]:
        index = offer.key or 0
        if offer.fidelity == "stitched" and self._stitching:
            index = int(self._stitching.stitches(np.array([index])).passage[0])
        return self._catalog.hold(index)

    def open_pages(self, cache: Cache) -> RawPages:
        """For a worker. It raises if the recording does not suit this cache."""
        return RawPages(
            self.reader,
            cache.rank,
            cache.identity(),
            {layer.name: PageFormat.model_validate(layer.encoding) for layer in cache.layers},
            verify=self.options.verify,
            budget=Budget(self.options.bank_mib << 20, self.options.pinned_mib << 20),
            stitching=self._stitching,
        )

    def texts(self) -> Texts:
        return Texts.of(self.reader, self._stitching)

    @cached_property
    def _stitching(self) -> Stitching | None:
        stitches = "stitched" in self.fidelities()
        return Stitching.of(self.reader.manifest, self.options.bank_mib) if stitches else None

    def _stitch(self, request: Request, index: int | None, tokens: int | None) -> int:
        if not (stitching := self._stitching):
            raise StrategyError("'stitched' is not among its fidelities()")
        if index is not None:
            self._prompt(index)
        if index is None or tokens is None:
            index, by_hash = stitching.ending_for(request.key, index)
            tokens = by_hash if tokens is None else tokens
        # A prompt's attention sink is never part of a context's end.
        self._check_cut(index, tokens, least=int(stitching.sinks[index]) + 1)
        return stitching.key(request.fillable, index, tokens, request.prompt[-1])

    def _prompt(self, index: int) -> RecordedPrompt:
        prompts = self.reader.manifest.prompts
        if not 0 <= index < len(prompts):
            raise StrategyError(f"the recording has prompts 0 to {len(prompts) - 1}, not {index}")
        return prompts[index]

    def _check_cut(self, index: int, tokens: int, least: int) -> None:
        prompt = self._prompt(index)
        most = prompt.tokens - 1
        least = least if self.reader.manifest.can_cut(prompt) else most
        if not least <= tokens <= most:
            raise StrategyError(
                f"recorded prompt {index} can end after {least} to {most} tokens, not {tokens}"
            )
