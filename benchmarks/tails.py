"""A fill and a computed tail, beside a real prefill, a real prefix hit and vLLM's own connector."""

import argparse
import itertools
import json
import logging
from functools import partial

import numpy as np
import torch

from benchmarks.measuring import calls_in, median_seconds, print_headings, print_row
from benchmarks.real_text import texts
from kvfill.log import WarningCollector
from kvfill.measure.backend import tail_params
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import running_engine
from kvfill.measure.progress import ignore
from tests.support.tokens import prompt_of

FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "2G"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}
CPU = torch.device("cpu")


def acceptance(args):
    """Of n-gram drafts, on windows of texts by people. The interval resamples whole texts."""
    speculation = ["--speculative-config", json.dumps(NGRAM), "--no-enable-prefix-caching"]
    flags = EngineFlags(args.model, [*FLAGS, *speculation])
    encoded = [flags.tokenizer.encode(text) for text in dict.fromkeys([*texts(), *texts(True)])]
    windows = [
        (index, text[end - args.context : end])
        for index, text in enumerate(encoded)
        for end in range(args.context, len(text), args.context)[: args.windows]
    ]
    sources, prompts = zip(*windows, strict=True)
    draws = np.random.default_rng(0).integers(len(encoded), size=(2000, len(encoded)))
    print_headings("KV", "tail", "tokens a step", "of a real prefill's", "same first token")
    with running_engine(flags, "prefill", WarningCollector(), ignore) as engine:
        runs = [("prefill", None), *(("real", tail) for tail in args.tails), ("random", 256)]
        real = None
        for name, tail in runs:
            engine.set_strategy(name)
            engine.uncached_prompt_tokens = tail
            batches = [prompts[at : at + 16] for at in range(0, len(prompts), 16)]
            done = [engine.run(batch, args.output_len) for batch in batches]
            outputs = [output for run in done for output in run.token_ids]
            # A request gets tokens once in each step, and its first comes with no draft.
            steps = np.concatenate([np.bincount(run.timeline.request) - 1 for run in done])
            tokens = np.bincount(sources, [len(output) - 1 for output in outputs])
            steps = np.bincount(sources, steps)
            length, drawn = tokens.sum() / steps.sum(), tokens[draws].sum(1) / steps[draws].sum(1)
            firsts = [output[0] for output in outputs]
            real = real or (length, drawn, firsts)
            low, high = np.quantile(drawn / real[1], [0.025, 0.975])
            same = sum(ours == theirs for ours, theirs in zip(firsts, real[2], strict=True))
            share = f"{length / real[0]:.2f} ({low:.2f} to {high:.2f})"
            print_row(name, tail or "-", f"{length:.2f}", share, f"{same} of {len(prompts)}")


def first_token(args):
    """One engine, with prefix caching. A request that leaves it all gets a real prefill."""
    from vllm import LLM, SamplingParams

    transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
    llm = LLM(
        args.model,
        kv_transfer_config=transfer | {"kv_connector_extra_config": {"strategy": args.strategy}},
        **{"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 2 << 30},
    )
    seeds = itertools.count(1)

    def request(past, tail, uncached, cached):
        params = SamplingParams(max_tokens=1, detokenize=False, extra_args=tail_params(uncached))
        prompt = (past or prompt_of(args.context, next(seeds))) + prompt_of(tail, next(seeds))
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        assert output.num_cached_tokens == cached

    shared, whole = prompt_of(args.context), 1 << 30
    request(shared, 1, whole, 0)
    print_headings("tail", "after a prefix hit, ms", "after a fill, ms", "ratio")
    for tail in args.tails:
        steps = {
            "hit": partial(request, shared, tail, whole, args.context),
            "fill": partial(request, None, tail, tail, args.context),
        }
        hit, fill = median_seconds(steps, args.repeats, CPU).values()
        print_row(tail, f"{hit * 1000:.0f}", f"{fill * 1000:.0f}", f"{fill / hit:.3f}")


def peer(args):
    """The step that admits a batch, on vLLM's scheduler with no model. Needs vLLM 0.36."""
    from tests.support import groups as kv
    from tests.support.rig import Rig

    logging.getLogger("vllm").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    llama = kv.attention(layers=32, block_size=16, num_kv_heads=8, head_size=128, head_size_v=128)

    def admit(rig, requests):
        added = [rig.add(prompts[each], max_tokens=1) for each in range(requests)]
        output = rig.start_step()
        assert [*output.num_scheduled_tokens.values()] == [256] * requests
        rig.finish_step(output)
        assert all(request.is_finished() for request in added)

    print_headings("values", "requests", "ms", "built-in, ms", "ratio", "torch calls", "built-in")
    for (values, std), requests in itertools.product((("constant", 0), ("random", 1)), (1, 16)):
        prompts = [prompt_of(256 + args.context // requests, each) for each in range(requests)]
        extra = {"uncached_prompt_tokens": 256, "fill_mean": 0.015, "fill_std": std}
        make = partial(Rig, [llama], extra, connector="PrefillBenchConnector")
        blocks = 1 + requests * (len(prompts[0]) // 16 + 1)
        steps = {
            module: partial(admit, make(module=module, num_blocks=blocks), requests)
            for module in ("kvfill", None)
        }
        ours, theirs = median_seconds(steps, args.repeats, CPU).values()
        times = f"{ours * 1000:.1f}", f"{theirs * 1000:.1f}", f"{theirs / ours:.1f}x"
        print_row(values, requests, *times, *map(calls_in, steps.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {each.__name__: each for each in (acceptance, first_token, peer)}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--tails", type=int, nargs="+", default=[1, 256, 512])
    parser.add_argument("--windows", type=int, default=4, help="of each text, for acceptance")
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--strategy", default="random", help="of first_token")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    benchmarks[args.benchmark](args)


if __name__ == "__main__":
    main()
