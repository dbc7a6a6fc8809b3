"""From a file to its mix."""

import json
import statistics

import pytest

from kvfill.errors import KVFillError
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.steady_mix import read_requests
from kvfill.measure.prompt_options import PromptOptions


@pytest.fixture
def mix_of(tmp_path):
    def mix_of(records, count=None, longest=4000, kv_is_real=False, has_tail=False):
        (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
        said = []
        requests = read_requests(
            read_prompt_file(path, PromptOptions(), count),
            lambda entries: [entry.token_ids for entry in entries],
            lambda progress: said.append(progress.message),
        )
        return requests.mix(longest, kv_is_real, has_tail), said

    return mix_of


def trace(*lengths):
    return [{"input_length": prompt, "output_length": output} for prompt, output in lengths]


def test_long_outputs_weigh_more_and_their_contexts_have_grown(mix_of):
    mix, _ = mix_of(trace((100, 101), (1000, 303)))
    # The first is there for a quarter of all steps, at 100 to 200 tokens.
    assert (mix.label, mix.context, mix.caveats) == ("p.jsonl", 901, [])
    assert mix.lengths(4) == [150, 1050, 1151, 1252]


def test_without_output_lengths_the_prompts_own_are_the_mix(mix_of):
    mix, _ = mix_of(trace((600, None), (700, None), (800, None), (9999, None)), count=3)
    assert (mix.context, mix.lengths(3), mix.lengths(1)) == (700, [600, 700, 800], [700])


def test_what_is_left_out_or_assumed_is_said(mix_of):
    mix, said = mix_of(trace((0, 5), (50, 0), (100, 101), (300, None)))
    assert said[1:] == [
        "Left out 2 requests with no output, or a prompt under two tokens.",
        "Those with no output length count with the others' mean, 101.",
    ]
    assert mix.lengths(2) == [150, 350]


def test_contexts_beyond_the_longest_are_left_out_with_a_warning(mix_of):
    mix, _ = mix_of(trace((100, 100), (3951, 100), (5000, 200)))
    assert mix.longest == 4000
    assert mix.caveats[0].message.startswith(
        "The mix leaves out 62.50% of the decoding in p.jsonl: in 2"
    )


@pytest.mark.parametrize(
    ("output_len", "settings", "context", "are_sent"),
    [
        (None, {}, 20, True),
        (None, {"has_tail": True}, 20, True),
        (41, {}, 40, False),
        (41, {"kv_is_real": True}, 20, True),
    ],
)
def test_real_prompts_are_sent_unless_only_their_lengths_serve(
    output_len, settings, context, are_sent, mix_of
):
    prompts = [[7] * 10, [8] * 30]
    records = [{"input_ids": prompt, "output_tokens": output_len} for prompt in prompts]
    mix, _ = mix_of(records, **settings)
    assert (mix.context, list(mix.prompts(2) or ())) == (context, prompts if are_sent else [])
    assert any("would have grown to 40" in c.message for c in mix.caveats) == bool(
        output_len and are_sent
    )


def test_a_large_data_set_is_sampled_from_end_to_end(mix_of):
    mix, said = mix_of([{"input_ids": [1] * (2 + n // 100)} for n in range(10_000)])
    assert statistics.fmean(mix.lengths(50)) == pytest.approx(51.5, rel=0.04)
    assert said[1] == "A random sample of 2048 stands for them."


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (trace((5000, 1)), "every prompt of p.jsonl is longer than 4000"),
        (trace((10, 0)), "holds no request with a prompt of 2 tokens and an output"),
        ([{"input_ids": [1, 2]}] * 2 + trace((10, 1)), r"2 as no count of tokens \(first line 1"),
    ],
)
def test_a_file_that_gives_no_mix_says_why(records, message, mix_of):
    with pytest.raises(KVFillError, match=message):
        mix_of(records)
