"""The experts that a step uses after each fill, and after a real prefill of real text.

They are counts, so one run is enough. `kvfill compare` would prefill again for each timed round.
"""

import argparse
import json

from benchmarks.measuring import print_headings, print_row
from benchmarks.real_text import texts
from kvfill.log import WarningCollector
from kvfill.measure.comparison.probes import run_probed
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import running_engine
from kvfill.measure.fills.fill import USUAL_TAIL
from kvfill.measure.inputs.passages import stitched_prompts
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import ignore

FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "4G"]
BATCH, OUTPUT_LEN = 8, 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--technical", action="store_true", help="see benchmarks.real_text")
    parser.add_argument("--tails", type=int, nargs="+", default=[USUAL_TAIL])
    parser.add_argument("--real", type=json.loads, default={}, help="options of the strategy")
    args = parser.parse_args()

    length = ["--max-model-len", str(args.context + 256)]
    flags = EngineFlags(args.model, [*FLAGS, *length, "--no-enable-prefix-caching"])
    real_text = [flags.tokenizer.encode(text)[: args.context] for text in texts(args.technical)]
    with running_engine(flags, "prefill", WarningCollector(), ignore) as engine:
        real = {"name": "real", **args.real}
        engine.set_strategy(real)
        passages = list(stitched_prompts(engine.texts(), [args.context] * BATCH, [0]))
        print_headings("KV", "experts a step", "hottest expert's load")
        for name, choice, prompts, tail in (
            ("real prefill of real text", "prefill", real_text, args.context),
            *((f"real, with a tail of {tail}", real, real_text, tail) for tail in args.tails),
            ("real, with its own passages", real, passages, 1),
            ("random", "random", real_text, 1),
            ("constant", "constant", real_text, 1),
        ):
            engine.set_strategy(choice)
            engine.uncached_prompt_tokens = tail
            # Requests that compute much start in turns, so need longer for as many full steps.
            shape = Workload(engine.info, OUTPUT_LEN, tail).shape({args.context: BATCH})
            probed = run_probed(engine, prompts, shape.output_len)
            print_row(name, f"{probed.distinct_experts:.2f}", f"{probed.hottest_expert_load:.2f}")


if __name__ == "__main__":
    main()
