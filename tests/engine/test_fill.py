"""Synthetic fills on a real engine."""

import math

import pytest
import torch

from tests.support.engines import FP8, NEEDS_FP8, SMOLLM, flags_for, generate, runs
from tests.support.plugins import pattern
from tests.support.processes import in_process
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine


@pytest.mark.both_engines
@pytest.mark.slow
@pytest.mark.very_slow
def test_real_weights_decode_without_a_prefill_and_a_seed_repeats_in_any_order():
    prompts = [prompt_of(2000), prompt_of(300, 1)]

    def outputs(seed, prompts):
        extra = {"strategy": {"name": "random", "seed": seed}}
        return in_process(generate, SMOLLM, extra, prompts, max_model_len=2200)

    first = outputs(7, prompts)
    assert [cached for _, cached, _ in first] == [1999, 299]
    assert [receipt["tokens_filled"] for *_, receipt in first] == [1999, 299]
    assert outputs(7, prompts[::-1])[::-1] == first
    assert outputs(8, prompts) != first


def error_at_start(model, extra):
    """As text, since pydantic's wrapper of the error cannot leave the process."""
    with pytest.raises(ValueError, match="kv_connector_extra_config") as raised:
        generate(model, extra, [[5, 6]])
    return str(raised.value)


@pytest.mark.both_engines
def test_a_bad_config_stops_the_engines_start(tiny):
    error = in_process(error_at_start, tiny("llama"), {"fill_std": -1})
    assert "'fill_std' should be greater than or equal to 0" in error


@pytest.mark.both_engines
def test_a_startup_fill_gives_what_a_fill_for_each_request_does(tiny):
    def tokens(extra):
        return in_process(generate, tiny("llama"), extra, [prompt_of(300)])[0][:2]

    once = tokens({"fill_mean": 0.5, "startup_fill": True})
    assert once == tokens({"fill_mean": 0.5})
    assert once != tokens({"strategy": "none"})


def runs_with_async_scheduling(model, flags, jobs):
    """The CPU platform turns it off, though its runner can do it."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    update_config = platform.check_and_update_config
    configs = []

    def keep_it_on(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True
        configs.append(config)

    platform.check_and_update_config = staticmethod(keep_it_on)
    done = runs(model, [*flags, "--async-scheduling"], jobs)
    assert configs[0].scheduler_config.get_scheduler_cls().__name__ == "AsyncScheduler"
    return done[0].token_ids, done[0].prefilled_tokens


@pytest.mark.both_engines
def test_async_scheduling_gives_the_same_tokens(tiny):
    model, flags = tiny("llama"), flags_for("llama")
    jobs = [("random", [prompt_of(300), prompt_of(65, 1)])]
    (plain,) = in_process(runs, model, [*flags, "--no-async-scheduling"], jobs)
    assert in_process(runs_with_async_scheduling, model, flags, jobs) == (plain.token_ids, 0)


def attend_to_a_filled_cache(model, flags):
    """What the engine's own attention layer gives for a query, over kvfill's pages."""
    from tests.support.driver import started

    seen = []
    with started(model, flags) as engine:
        layers = engine.config.compilation_config.static_forward_context
        layer = layers["model.layers.0.self_attn.attn"]
        forward = layer.forward

        def watched(*inputs):
            output = forward(*inputs)
            seen.append([each.cpu().tolist() for each in (*inputs, output)])
            return output

        layer.forward = watched  # The latest vLLM would not call a forward hook.
        engine.run("tests.support.plugins:Patterned", [prompt_of(65)], 1)
    return seen[0]


@pytest.mark.both_engines
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=NEEDS_FP8)])
def test_the_attention_kernel_reads_each_value_at_its_token_head_and_channel(fp8, tiny):
    from kvfill.plugins import Layer

    flags = flags_for("llama", *FP8 * fp8)
    seen = in_process(attend_to_a_filled_cache, tiny("llama"), flags)
    query, key, value, output = map(torch.tensor, seen)
    page = pattern(Layer(name="", kind="attention", shape=(32, 2, 64), dtype=torch.float32))
    last = torch.cat([key.view(1, 2, 32), value.view(1, 2, 32)], dim=-1)
    stored = torch.cat([page, 2 * page, last]).to(torch.float8_e4m3fn if fp8 else torch.float32)
    keys, values = stored.float().repeat_interleave(2, dim=1).chunk(2, dim=-1)
    scores = torch.einsum("hc,thc->ht", query.view(4, 32), keys) / math.sqrt(32)
    expected = torch.einsum("ht,thc->hc", scores.softmax(-1), values)
    torch.testing.assert_close(output.view(4, 32), expected, atol=0.01, rtol=0.01)
