import pytest

from kvfill.core.config import ModelTraits, parse_config
from kvfill.errors import KVFillError


@pytest.mark.parametrize(
    ("extra", "name", "options"),
    [
        ({}, "constant", {"value": 0.015}),
        ({"strategy": "random"}, "random", {"seed": 0, "mean": 0.0, "std": 1.0}),
        ({"strategy": {"name": "constant", "value": 2}}, "constant", {"value": 2.0}),
        ({"fill_mean": 0.5}, "constant", {"value": 0.5}),
        ({"fill_std": 0}, "constant", {"value": 0.015}),
        ({"fill_mean": "-2E+1"}, "constant", {"value": -20.0}),
        ({"fill_std": 0.1}, "random", {"seed": 0, "mean": 0.015, "std": 0.1}),
    ],
)
def test_good_configs(extra, name, options):
    strategy = parse_config(extra).strategy
    assert (strategy.name, strategy.options.model_dump()) == (name, options)


def random(**options):
    return {"strategy": {"name": "random", **options}}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"stratgy": "random"}, "'stratgy' .did you mean 'strategy'.*accepted keys: strategy, unc"),
        (
            {"strategy": "rnd"},
            "unknown strategy 'rnd'; installed: constant, none, .*random, replay",
        ),
        (random(value=1), "'random': unknown key 'value', accepted keys: seed, mean, std"),
        (random(std=-1), "'std' should be greater than or equal to 0, not -1"),
        (random(mean=float("nan")), "'mean' should be a finite number"),
        (random(std=float("inf")), "'std' should be a finite number"),
        (random(std=None), "'std' should be a valid number, not null"),
        (random(mean="big"), "'mean' should be a valid number, not 'big'"),
        (random(mean="0.5"), "'mean' should be a valid number, not '0.5'"),
        (random(mean="1e999"), "'mean' should be a finite number"),
        (random(std="-1e-3"), "'std' should be greater than or equal to 0"),
        (random(mean=True), "'mean' should be a valid number"),
        (random(seed=1.5), "'seed' should be a valid integer"),
        ({"fill_std": -0.1}, "'fill_std' should be greater than or equal to 0"),
        ({"fill_mean": None}, "'fill_mean' should be a valid number, not null"),
        ({"fill_mean": 1, "strategy": "constant"}, "'fill_mean' cannot be mixed with 'strategy'"),
        ({"strategy": None}, "'strategy' must be a name, .* not null"),
        ({"strategy": {"seed": 1}}, "'strategy' must be a name, or an object with a 'name'"),
        ({"strategy": "replay"}, "'path' is required"),
        ({"strategy": {"name": "replay", "path": "nowhere"}}, "nowhere is not a recording"),
        ({"on_preempt": "drop"}, "'on_preempt' should be 'refill' or 'recompute', not 'drop'"),
        ({"startup_fill": "maybe"}, "'startup_fill' should be a valid boolean"),
        (None, "must be a JSON object"),
    ],
)
def test_bad_configs_name_the_key_and_what_is_accepted(extra, message):
    with pytest.raises(KVFillError, match=message):
        parse_config(extra)


@pytest.mark.parametrize(
    ("extra", "model", "name"),
    [
        ({}, ModelTraits(), "constant"),
        ({}, ModelTraits("experts"), "real"),
        ({"uncached_prompt_tokens": 8}, ModelTraits("experts"), "real"),
        ({}, ModelTraits("experts", has_dummy_weights=True), "constant"),
        ({}, ModelTraits("an indexer", is_sparse=True, has_dummy_weights=True), "random"),
        ({"fill_mean": 0.015}, ModelTraits("experts"), "constant"),
        ({"startup_fill": True}, ModelTraits("experts"), "constant"),
        ({"strategy": "auto"}, ModelTraits(), "random"),
        ({"strategy": {"name": "auto", "passages": 2}}, ModelTraits("experts"), "real"),
        ({"strategy": "real"}, ModelTraits(), "real"),
    ],
)
def test_the_strategy_goes_by_the_model(extra, model, name):
    assert parse_config(extra, model).strategy.name == name
