"""The built-in strategies pass the conformance kit, and each of its checks can fail."""

import itertools
from dataclasses import replace

import pytest
import torch

from kvfill.errors import StrategyError
from kvfill.plugins import Offer, Strategy
from kvfill.plugins.testing import SAMPLES, StrategyConformance
from kvfill.strategies.constant import Constant
from kvfill.strategies.none import Nothing
from kvfill.strategies.random import Random
from kvfill.strategies.replay import Replay
from tests.support import plugins
from tests.support.recordings import layer_record, write_recording


class TestConstant(StrategyConformance):
    strategy = Constant


class TestRandom(StrategyConformance):
    strategy = Random


class TestSeeded(StrategyConformance):
    strategy = plugins.Seeded


class TestNone(StrategyConformance):
    strategy = Nothing


class TestReplay(StrategyConformance):
    @pytest.fixture(autouse=True)
    def _record(self, tmp_path):
        layers = {each.name: each.encoding for name in SAMPLES for each in self.make_layers(name)}
        self.folder = write_recording(tmp_path, [list(range(200)), [5] * 90], [layers])

    def make_strategy(self):
        return Replay(Replay.Options(path=str(self.folder)))

    def make_layers(self, sample):
        return [
            replace(
                each, encoding=layer_record(each.page_bytes, each.shape[0] * (sample != "mamba"))
            )
            for each in SAMPLES[sample]
        ]


def valued(function):
    """A strategy whose pages each hold one number."""

    class Valued(Strategy):
        name = "valued"

        def values(self, layer, pages):
            numbers = function(pages).float().view(-1, *[1] * len(layer.shape))
            return numbers.expand(len(pages), *layer.shape)

    return Valued


class Greedy(plugins.Patterned):
    def offer(self, request):
        return Offer(len(request.prompt))


class Fickle(plugins.Patterned):
    keys = itertools.count()

    def offer(self, request):
        return Offer(request.fillable, key=next(self.keys))


CALLS = itertools.count()
BASICS = "test_shapes_dtypes_and_finite_values"


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(
    ("strategy", "check", "message"),
    [
        (plugins.WrongShape, BASICS, "the shape of"),
        (plugins.WrongDtype, BASICS, "the dtype of"),
        (plugins.NanBank, BASICS, "not finite"),
        (valued(lambda pages: 1 / pages.positions), BASICS, "not finite"),
        (
            type("Wild", (plugins.WildPick,), {"pick": lambda s, ls, p: p.seeds(ls)}),
            BASICS,
            "outside",
        ),
        (plugins.WildSeeded, BASICS, "outside"),
        (
            type("Two", (plugins.Seeded,), {"pick": plugins.PatternedBank.pick}),
            BASICS,
            "disagree",
        ),
        (valued(lambda pages: pages.keys * 0 + next(CALLS)), "test_repeatable", "different values"),
        (valued(lambda pages: 0 * torch.rand(len(pages))), "test_repeatable", "global generator"),
        (valued(lambda pages: torch.arange(len(pages))), "test_independent_of_order", "its order"),
        (valued(lambda pages: pages.block_ids), "test_independent_of_block_ids", "block IDs"),
    ],
)
def test_the_kit_catches_a_broken_strategy(strategy, check, message, sample):
    kit = type("Kit", (StrategyConformance,), {"strategy": strategy})()
    with pytest.raises((AssertionError, StrategyError), match=message):
        getattr(kit, check)(sample)


@pytest.mark.parametrize(("strategy", "message"), [(Greedy, "is not 0 to"), (Fickle, "different")])
def test_the_kit_catches_a_broken_offer(strategy, message):
    kit = type("Kit", (StrategyConformance,), {"strategy": strategy})()
    with pytest.raises((AssertionError, StrategyError), match=message):
        kit.test_offers_are_valid_and_repeatable()
