"""Whether the parts of `--explain` add up to the step, which is timed in other runs."""

import argparse

from benchmarks.measuring import print_headings, print_row
from kvfill import measure
from kvfill.measure.reports.explanation import rate_in_words

FLAGS = ["--dtype", "float32", "--max-model-len", "2200", "--kv-cache-memory-bytes", "1G"]


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to vLLM.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, engine_flags = parser.parse_known_args()

    config = measure.BenchConfig(
        model=args.model,
        engine_flags=engine_flags or [*FLAGS, "--enforce-eager"],
        strategy="random",
        contexts=[512, 2048],
        batches=[1, 4],
        explain=True,
    )
    points = measure.bench(config).points
    parts = [part for part, ms in points[0].explanation.parts_ms.items() if ms]
    print_headings("context", "batch", "step ms", "parts ms", "parts / step", *parts, "rate")
    for point in points:
        times, step = point.explanation.parts_ms, point.step_ms_median
        total = sum(times.values())
        print_row(
            *(point.context, point.batch, f"{step:.1f}", f"{total:.1f}", f"{total / step:.3f}"),
            *(f"{times[part] / total:.0%}" for part in parts),
            rate_in_words(point.explanation),
        )


if __name__ == "__main__":
    main()
