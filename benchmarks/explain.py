"""Whether the parts of `--explain` add up to the step, which is timed in other runs."""

import argparse
import statistics

from benchmarks.measuring import print_headings, print_row
from kvfill import measure

FLAGS = ["--dtype", "float32", "--max-model-len", "2200", "--kv-cache-memory-bytes", "1G"]


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to vLLM.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--starts", type=int, default=3)
    args, engine_flags = parser.parse_known_args()

    config = measure.BenchConfig(
        model=args.model,
        engine_flags=engine_flags or [*FLAGS, "--enforce-eager"],
        strategy="random",
        contexts=[512, 2048],
        batches=[1, 4],
        explain=True,
    )
    starts = [measure.bench(config).points for _ in range(args.starts)]
    print_headings("context", "batch", "step ms", "parts / step", "least to most", "other")
    for points in zip(*starts, strict=True):
        steps = [point.step_ms_median for point in points]
        parts = [point.explanation.parts_ms for point in points]
        ratios = [sum(each.values()) / step for each, step in zip(parts, steps, strict=True)]
        other = statistics.median(each["other"] / sum(each.values()) for each in parts)
        print_row(
            *(points[0].context, points[0].batch, f"{statistics.median(steps):.1f}"),
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{other:.0%}",
        )


if __name__ == "__main__":
    main()
