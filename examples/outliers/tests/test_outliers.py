import torch
from kvfill_outliers import Outliers

from kvfill.plugins import Layer
from kvfill.plugins.testing import StrategyConformance


class TestOutliers(StrategyConformance):
    strategy = Outliers


def test_only_a_few_key_channels_are_large():
    layer = Layer(name="a", kind="attention", shape=(16, 2, 128), dtype=torch.half, key_channels=64)
    spread = Outliers(Outliers.Options(channels=3)).bank(layer).flatten(0, 2).std(0)
    assert (spread[:64] > 10).sum() == 3
    assert (spread < 2).sum() == 125
