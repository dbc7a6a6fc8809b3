"""kvfill's account of which batches run in a CUDA graph, against vLLM's own dispatchers."""

import copy
import itertools
import os
from types import SimpleNamespace

import pytest

from kvfill.measure.backend import Run
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.graphs import GraphLimit, Graphs, graph_limit
from tests.support.engines import NGRAM
from tests.support.graphs import RUNNERS, dispatcher_of, give_graphs
from tests.support.hooked import hooked
from tests.support.installed import LATEST

MODES = ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "PIECEWISE", "FULL"]
SIZES = [{}, {"max_cudagraph_capture_size": 100}, {"cudagraph_capture_sizes": [1, 8, 50]}]
if LATEST:
    SIZES += [
        {"max_decode_cudagraph_capture_requests": 600},
        {"decode_cudagraph_capture_request_sizes": [4], "max_prefill_cudagraph_capture_tokens": 90},
    ]


@pytest.fixture(scope="module")
def config_of(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())
        words = ["--max-num-seqs", "700", "--max-num-batched-tokens", "8192", "--enforce-eager"]
        flags = EngineFlags(str(tiny("llama")), [*words, "--speculative-config", NGRAM])
        made = flags.args.create_engine_config()

    def config_of(mode, drafts=0, **sizes):
        config = copy.copy(made)
        for part in ("compilation_config", "speculative_config"):
            setattr(config, part, copy.copy(getattr(made, part)))
        config.speculative_config.num_speculative_tokens = drafts
        config.speculative_config = config.speculative_config if drafts else None
        give_graphs(config, mode, **sizes)
        return config

    return config_of


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("mode", MODES)
def test_the_limit_is_where_vllm_stops_taking_a_graph(mode, runner, config_of):
    for drafts, sizes in itertools.product((0, 2, 3), SIZES):
        config = config_of(mode, drafts, **sizes)
        dispatch = dispatcher_of(config, runner)
        in_graphs = [batch for batch in range(1, 701) if dispatch(batch).cg_mode]
        assert in_graphs == list(range(1, graph_limit(config).largest_batch + 1)), (drafts, sizes)


@pytest.mark.parametrize(("drafts", "largest"), [(0, 512), (3, 128)])
@pytest.mark.parametrize("mode", MODES)
def test_the_flag_that_is_named_raises_the_limit(mode, drafts, largest, config_of):
    limit = graph_limit(config_of(mode, drafts))
    assert limit.largest_batch == largest
    setting = limit.flag.removeprefix("-cc.").lstrip("-").replace("-", "_")
    assert dispatcher_of(config_of(mode, drafts, **{setting: 640}))(largest + 32).cg_mode


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("-cc.mode=0", "--flag"),
        ("--max-cudagraph-capture-size 16", "--max-cudagraph-capture-size"),
        ('-cc {"cudagraph_capture_sizes":[16]}', "cudagraph_capture_sizes in --compilation-config"),
    ],
)
def test_sizes_that_a_recipe_sets_are_named_since_vllm_refuses_a_second_way(
    words, named, tiny, monkeypatch
):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    flags, run = EngineFlags(str(tiny("llama")), words.split()), Run([[]] * 17, None)
    Graphs([GraphLimit(16, "--flag", False)], flags.args, flags.graph_flag).mark(run)
    assert run.caveats[0].message.endswith(f"raise {named}")


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_probe_turns_graphs_off_and_on_again(runner, config_of):
    import torch

    from kvfill.measure.comparison.probes import Probe

    model = torch.nn.Identity()
    model.compute_logits = print
    dispatch = dispatcher_of(config_of(MODES[0]), runner)
    with hooked(model, lambda: Probe(is_moe=True)):
        assert not dispatch(8).cg_mode
    assert dispatch(8).cg_mode


def test_an_engine_with_no_graphs_has_no_limit(config_of):
    assert graph_limit(config_of("NONE")) is None
    assert graph_limit(config_of("PIECEWISE", drafts=3)).drafts_vary  # as n-gram's do


@pytest.mark.parametrize(
    ("limit", "batch", "in_graph", "is_warned"),
    [
        (GraphLimit(16, "--flag", False), 64, True, False),
        (GraphLimit(16, "--flag", False), 65, False, True),
        (GraphLimit(16, "--flag", True), 64, None, False),
        (GraphLimit(16, "--flag", True), 65, None, True),
        (None, 65, False, False),
    ],
)
def test_behind_a_server_the_fullest_rank_decides(limit, batch, in_graph, is_warned):
    parallel = SimpleNamespace(data_parallel_size=4, pipeline_parallel_size=1)
    run = Run([[]] * batch, None)
    Graphs([limit] * 4, parallel).mark(run)
    assert run.cuda_graph is in_graph
    assert ["so 64 in all" in each.message for each in run.caveats] == [True] * is_warned
