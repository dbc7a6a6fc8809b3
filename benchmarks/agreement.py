"""SmolLM2's step time three ways, in turns: in process, by `--url`, and by `vllm bench serve`."""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import print_headings, print_row
from kvfill.log import WarningCollector
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.http.backend import Server
from kvfill.measure.engines.http.client import Client
from kvfill.measure.inputs.workload import Workload
from kvfill.measure.progress import ignore
from kvfill.measure.results.intervals import paired_change, relative_margin
from kvfill.measure.results.timer import time_run
from tests.support.engines import SMOLLM, SMOLLM_FLAGS, flags_for
from tests.support.servers import serving

CONTEXT, BATCH, OUTPUT_LEN, ROUNDS = 512, 4, 24, 6


def by_kvfill(backend, repeat):
    prompts = Workload(backend.info, OUTPUT_LEN).made_up_prompts([CONTEXT] * BATCH, repeat)
    return time_run(backend.run(prompts, OUTPUT_LEN)).tpot_ms_median


def by_vllm(server, folder):
    server.bench(
        *("--dataset-name", "random", "--num-prompts", BATCH, "--ignore-eos", "--temperature", 0),
        *("--random-input-len", CONTEXT, "--random-output-len", OUTPUT_LEN),
        *("--save-result", "--result-dir", folder, "--result-filename", "vllm.json"),
    )
    return json.loads((folder / "vllm.json").read_text())["median_itl_ms"]


def measure(folder):
    with serving(SMOLLM, {"strategy": "random"}, folder, *SMOLLM_FLAGS) as server:
        flags = EngineFlags(SMOLLM, flags_for("llama", *SMOLLM_FLAGS))
        from kvfill.measure.engines.local.engine import running_engine

        with running_engine(flags, "random", WarningCollector(), ignore) as engine:
            client = Server(
                [Client(server.url, None, 60)],
                None,
                Announcer(WarningCollector(), ignore),
                {"temperature": 0},
            )
            ways = {
                "`kvfill bench MODEL`": lambda repeat: by_kvfill(engine, repeat),
                "`kvfill bench --url`": lambda repeat: by_kvfill(client, repeat),
                "`vllm bench serve`": lambda repeat: by_vllm(server, folder),
            }
            names, times = list(ways), {name: [] for name in ways}
            for repeat in range(ROUNDS):
                for name in names[repeat % 3 :] + names[: repeat % 3]:
                    times[name].append(ways[name](repeat))
            return times


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        times = measure(Path(folder))
    print_headings("by", "step ms", "95% interval", "against the first", "its 95% interval")
    first = next(iter(times.values()))
    for name, values in times.items():
        step = statistics.median(values)
        factor, change = 1 + relative_margin(step, values), paired_change(first, values)
        against = f"{change.estimate:+.1%}", f"{change.low:+.1%} to {change.high:+.1%}"
        interval = f"{step / factor:.1f} to {step * factor:.1f}"
        print_row(name, f"{step:.1f}", interval, *(("", "") if values is first else against))


if __name__ == "__main__":
    main()
