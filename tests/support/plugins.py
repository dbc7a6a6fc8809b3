"""Strategies that tests select as `tests.support.plugins:Name`."""

import torch

from kvfill.plugins import BankStrategy, Offer, ReplayStrategy, SeededPicks, Strategy


def pattern(layer):
    """Values that differ by token, head and channel."""
    generator = torch.Generator().manual_seed(layer.numel)
    return torch.randn(layer.shape, generator=generator) * 3


class Patterned(Strategy):
    name = "patterned"

    def values(self, layer, pages):
        scales = (pages.positions + 1.0).view(-1, *[1] * len(layer.shape))
        return pattern(layer) * scales


class PatternedBank(BankStrategy):
    name = "patterned-bank"

    def bank(self, layer):
        return torch.stack([pattern(layer) * scale for scale in (1, 2, 3)])

    def pick(self, layers, pages):
        return (pages.positions % 3).expand(len(layers), -1)


class Half(Patterned):
    name = "half"

    def offer(self, request):
        return Offer(request.fillable // 2)


class Moody(Patterned):
    name = "moody"

    def offer(self, request):
        return Offer(request.fillable // (len(request.prompt) % 2))


class WrongShape(Strategy):
    name = "wrong-shape"

    def values(self, layer, pages):
        return torch.zeros(len(pages), 3)


class WrongDtype(Strategy):
    name = "wrong-dtype"

    def values(self, layer, pages):
        return torch.zeros(len(pages), *layer.shape, dtype=torch.int32)


class NanBank(PatternedBank):
    name = "nan-bank"

    def bank(self, layer):
        bank = super().bank(layer)
        bank.view(-1)[-5] = torch.nan
        return bank


class WildPick(PatternedBank):
    name = "wild-pick"

    def pick(self, layers, pages):
        return pages.positions.expand(len(layers), -1)


class LateWildPick(PatternedBank):
    name = "late-wild-pick"

    def pick(self, layers, pages):
        return torch.where(pages.positions == 2, -1, 0).expand(len(layers), -1)


class Seeded(BankStrategy):
    """It leaves its picks to the kernel, with another seed for another kind of layer."""

    name = "seeded"
    count = 4

    def bank(self, layer):
        return torch.stack([pattern(layer) * scale for scale in range(1, 6)])

    def seeded_picks(self, layer):
        return SeededPicks(self.count, seed=len(layer.shape))


class Unseeded(Seeded):
    """The same values, through `pick`."""

    def seeded_picks(self, layer):
        return None

    def pick(self, layers, pages):
        return torch.stack([pages.seeds(each, len(each.shape)) % self.count for each in layers])


class WildSeeded(Seeded):
    name = "wild-seeded"
    count = 8


class OddSeeded(Seeded):
    name = "odd-seeded"
    count = 3


class Choosy(ReplayStrategy):
    name = "choosy"
    choice = None

    def choose(self, request):
        return self.choice


class Staircase(BankStrategy):
    """A flat bank in which neighbouring tokens, and groups of 16 channels, need other scales."""

    name = "staircase"

    def bank(self, layer):
        tokens, channels = torch.arange(1000)[:, None], torch.arange(layer.shape[-1])
        return ((1 + tokens % 7) * 2.0 ** (channels // 16 % 3)).flatten()

    def pick(self, layers, pages):
        return (pages.positions % 5 * 1001).expand(len(layers), -1)
