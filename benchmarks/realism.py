"""How well the output after each fill follows from the text that its context ends with.

The score is the output's mean log-probability, by transformers, given only that last passage.
"""

import argparse
import statistics

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measuring import print_headings, print_row
from benchmarks.real_text import texts
from kvfill.core.recording.page_file import token_bytes
from kvfill.core.recording.replay.endings import EndingIndex
from kvfill.log import WarningCollector
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import running_engine
from kvfill.measure.fills.choice import replay_of
from kvfill.measure.inputs.passages import stitched_prompts
from kvfill.measure.progress import ignore

FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "2G"]


def score(model, passage, output):
    with torch.inference_mode():
        logits = model(torch.tensor([passage + output])).logits[0, len(passage) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(output)), output].mean())


def last_passages(starter, prompts):
    """Each from its first token, and with the prompt's last one."""
    passages = [starter.tokens(index).tolist() for index in range(len(starter.lengths))]
    index = EndingIndex(starter.stitching, [(token_bytes(each), True) for each in passages])
    endings = (index.longest_ending(token_bytes(prompt)) for prompt in prompts)
    return [passages[passage][: end + 1] for passage, end in endings]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--output-len", type=int, default=16)
    args = parser.parse_args()

    flags = EngineFlags(args.model, [*FLAGS, "--no-enable-prefix-caching"])
    real_text = [flags.tokenizer.encode(text)[: args.context] for text in texts()[: args.count]]
    with running_engine(flags, "prefill", WarningCollector(), ignore) as engine:
        engine.set_strategy("real")
        stitched = list(stitched_prompts(engine.texts(), [args.context] * args.count, [0]))
        endings = last_passages(engine.texts(), stitched)
        (folder,) = engine.connector.recording.on_workers(lambda worker: worker.store.folder)
        tiling = replay_of(folder) | {"on_miss": "tile", "max_computed_tokens": 0}
        runs = {
            "real prefill of real text": ("prefill", real_text, [p[-256:] for p in real_text]),
            "real prefill of the stitched prompts": ("prefill", stitched, endings),
            "real prefill of the last passages alone": ("prefill", endings, endings),
            "real": ("real", stitched, endings),
            "tile": (tiling, stitched, endings),
            "random": ("random", stitched, endings),
        }
        outputs = {}
        for name, (choice, prompts, _) in runs.items():
            engine.set_strategy(choice)
            engine.wipe_cache()
            outputs[name] = engine.run(prompts, args.output_len).token_ids

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print_headings("KV", "mean log-probability", "the first output")
    for name, (_, _, passages) in runs.items():
        scores = [score(model, *pair) for pair in zip(passages, outputs[name], strict=True)]
        example = flags.tokenizer.decode(outputs[name][0])
        print_row(name, f"{statistics.fmean(scores):.2f}", repr(example))


if __name__ == "__main__":
    main()
