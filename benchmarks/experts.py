"""The experts that a step uses after each fill, and after a real prefill of real text.

They are counts, so one run is enough. `kvfill compare` would prefill again for each timed round.
"""

import argparse

from benchmarks.measuring import print_headings, print_row
from benchmarks.real_text import texts
from kvfill.core.recording.reader import RecordingReader
from kvfill.log import WarningCollector
from kvfill.measure.comparison.probes import run_probed
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import running_engine
from kvfill.measure.fills.choice import RealOptions, stitching_of
from kvfill.measure.fills.starter import cached_starter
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
    args = parser.parse_args()

    length = ["--max-model-len", str(args.context + 256)]
    flags = EngineFlags(args.model, [*FLAGS, *length, "--no-enable-prefix-caching"])
    real_text = [flags.tokenizer.encode(text)[: args.context] for text in texts(args.technical)]
    with running_engine(flags, "prefill", WarningCollector(), ignore) as engine:
        folder = cached_starter(engine, flags, RealOptions(), BATCH, ignore)
        stitched = list(stitched_prompts(RecordingReader(folder), [args.context] * BATCH, [0]))
        # A real prefill starts its requests in turns, so it needs longer for as many full steps.
        staggered = Workload(engine.info, OUTPUT_LEN, may_prefill=True).shape({args.context: BATCH})
        print_headings("KV", "experts a step", "hottest expert's load")
        for name, choice, prompts, output_len in (
            ("real prefill of real text", "prefill", real_text, staggered.output_len),
            ("real", stitching_of(folder), stitched, OUTPUT_LEN),
            ("random", "random", real_text, OUTPUT_LEN),
            ("constant", "constant", real_text, OUTPUT_LEN),
        ):
            engine.set_strategy(choice)
            probed = run_probed(engine, prompts, output_len)
            print_row(name, f"{probed.distinct_experts:.2f}", f"{probed.hottest_expert_load:.2f}")


if __name__ == "__main__":
    main()
