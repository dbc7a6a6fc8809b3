"""Calls a strategy and checks its answers, for the engine and for the conformance kit alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from kvfill.errors import KVFillError, StrategyError
from kvfill.plugins.discovery import describe
from kvfill.plugins.inputs import Layer, Offer, Pages, Request
from kvfill.plugins.strategy import BankStrategy, RawStrategy, SeededPicks, Strategy

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int64,)


class BrokenContractError(Exception):
    """An answer that the contract does not allow. `blamed_on` adds whose it is."""


@contextmanager
def blamed_on(strategy: Strategy | type[Strategy], method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, BrokenContractError | KVFillError) else describe(error)
        where = "" if isinstance(error, KVFillError) else f", in {method}()"
        raise StrategyError(f"strategy {strategy.name!r}{where}: {cause}") from error


def ask_offer(strategy: Strategy, request: Request) -> Offer:
    """The strategy's offer, with its key filled in."""
    with blamed_on(strategy, "offer"):
        offer = strategy.offer(request)
        if not isinstance(offer.tokens, int) or not 0 <= offer.tokens <= request.fillable:
            raise BrokenContractError(f"{offer.tokens!r} tokens is not 0 to {request.fillable}")
        if not offer.tokens:
            return Offer(0, key=0)
        if offer.fidelity not in strategy.fidelities():
            raise BrokenContractError(f"{offer.fidelity!r} is not among its fidelities()")
        key = request.key if offer.key is None else offer.key
        if not isinstance(key, int) or not -(1 << 63) <= key < 1 << 63:
            raise BrokenContractError(f"the key {key!r} is not an int64")
        return Offer(offer.tokens, offer.fidelity, key)


def ask_values(strategy: Strategy, layer: Layer, pages: Pages) -> torch.Tensor:
    with blamed_on(strategy, "values"):
        values = strategy.values(layer, pages)
        _expect(values, FLOATS, (len(pages), *layer.shape), f"the values for {layer.name}")
        _expect_finite(values, layer)
        return values.detach()


def ask_bank(strategy: BankStrategy, layer: Layer) -> torch.Tensor:
    with blamed_on(strategy, "bank"):
        bank = strategy.bank(layer)
        _expect(bank, FLOATS, None, f"the bank for {layer.name}")
        if (bank.ndim != 1 and bank.shape[1:] != layer.shape) or bank.numel() < layer.numel:
            raise BrokenContractError(
                f"the bank for {layer.name} has shape {list(bank.shape)}; it must be pages of "
                f"shape {list(layer.shape)}, or flat with {layer.numel} values or more"
            )
        _expect_finite(bank, layer)
        return bank


def last_pick(bank: torch.Tensor, layer: Layer) -> int:
    return len(bank) - (layer.numel if bank.ndim == 1 else 1)


def ask_seeded_picks(strategy: BankStrategy, layer: Layer, last_pick: int) -> SeededPicks | None:
    with blamed_on(strategy, "seeded_picks"):
        if (seeded := strategy.seeded_picks(layer)) is None:
            return None
        if not isinstance(seeded, SeededPicks):
            raise BrokenContractError(f"it must return SeededPicks or None, not {seeded!r}")
        count = seeded.count
        if not isinstance(count, int) or not 0 < count <= 1 << 32 or count & (count - 1):
            raise BrokenContractError(f"the count {count!r} is not a power of 2, up to 2**32")
        if count - 1 > last_pick:
            raise BrokenContractError(
                f"picks 0 to {count - 1} reach outside the bank for {layer.name}, which allows 0 "
                f"to {last_pick}"
            )
        return seeded


def ask_picks(
    strategy: BankStrategy, layers: Sequence[Layer], pages: Pages, last_picks: torch.Tensor
) -> torch.Tensor:
    with blamed_on(strategy, "pick"):
        picks = strategy.pick(layers, pages)
        _expect(picks, INDICES, (len(layers), len(pages)), "the picks")
        lowest, highest = picks.amin(1), picks.amax(1)
        outside = (lowest < 0) | (highest > last_picks)
        if bool(outside.any()):
            at = int(outside.nonzero()[0])
            raise BrokenContractError(
                f"picks {int(lowest[at])} to {int(highest[at])} reach outside the bank for "
                f"{layers[at].name}, which allows 0 to {int(last_picks[at])}"
            )
        return picks


def ask_buffers(strategy: RawStrategy) -> Sequence[torch.Tensor]:
    with blamed_on(strategy, "buffers"):
        buffers = strategy.buffers()
        if not buffers:
            raise BrokenContractError("there is no buffer")
        for buffer in buffers:
            _expect(buffer, (torch.uint8,), None, "a buffer")
            if buffer.ndim != 1 or not buffer.is_contiguous() or not buffer.is_cpu:
                raise BrokenContractError("a buffer must be flat, dense and on the host")
        return buffers


def ask_locations(
    strategy: RawStrategy, layers: Sequence[Layer], pages: Pages, buffer_sizes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    with blamed_on(strategy, "locate"):
        which, offsets = strategy.locate(layers, pages)
        rows = (len(layers),) if getattr(which, "ndim", 1) == 2 else ()
        _expect(which, INDICES, (*rows, len(pages)), "the buffer indices")
        _expect(offsets, INDICES, (len(layers), len(pages)), "the offsets")
        if int(which.min()) < 0 or int(which.max()) >= len(buffer_sizes):
            raise BrokenContractError("a page names a buffer that does not exist")
        last = buffer_sizes[which] - torch.tensor([[layer.page_bytes] for layer in layers])
        if int(offsets.min()) < 0 or bool((offsets > last).any()):
            raise BrokenContractError("a page lies outside its buffer")
        return which, offsets


def _expect(
    answer: object, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...] | None, what: str
) -> None:
    if not isinstance(answer, torch.Tensor):
        raise BrokenContractError(f"{what} must be a torch tensor, not {type(answer).__name__}")
    if answer.dtype not in dtypes:
        accepted = " or ".join(map(str, dtypes))
        raise BrokenContractError(f"the dtype of {what} is {answer.dtype}; it must be {accepted}")
    if shape is not None and answer.shape != shape:
        raise BrokenContractError(
            f"the shape of {what} is {list(answer.shape)}; it must be {list(shape)}"
        )


def _expect_finite(values: torch.Tensor, layer: Layer) -> None:
    # A NaN or an infinity shows in the extremes, which need no temporary of the values' size.
    if not all(bool(extreme.isfinite()) for extreme in torch.aminmax(values)):
        raise BrokenContractError(f"a value for {layer.name} is not finite")
