"""What admitting long requests costs the scheduler half, beside vLLM's own share. Needs vLLM."""

import gc
import logging
import pickle
import statistics
import time

from benchmarks.measuring import print_headings, print_row
from tests.support.rig import Rig
from tests.support.tokens import prompt_of

CONTEXT = 128 << 10
HOOKS = (
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
)


def timed(function, spent):
    def wrapper(*args):
        started = time.perf_counter()
        result = function(*args)
        spent.append(time.perf_counter() - started)
        return result

    return wrapper


def measure(strategy, count):
    rig = Rig(extra={"strategy": strategy}, num_blocks=count * CONTEXT // 16 + 1, with_worker=False)
    prompts = [prompt_of(CONTEXT, seed) for seed in range(count)]
    creating, scheduling, hooks, sending = [], [], [], []
    for hook in HOOKS:
        setattr(rig.scheduler.connector, hook, timed(getattr(rig.scheduler.connector, hook), hooks))
    gc.collect()
    gc.disable()  # A collection walks the whole of each prompt, and bills whoever allocates next.
    for prompt in prompts:
        timed(rig.scheduler.add_request, scheduling)(timed(rig.request, creating)(prompt))
    output = timed(rig.scheduler.schedule, scheduling)()
    assert output.total_num_scheduled_tokens == count
    timed(pickle.dumps, sending)(output.kv_connector_metadata)
    gc.enable()
    return sum(hooks) + sum(sending), sum(scheduling) - sum(hooks), sum(creating)


def main():
    logging.disable(logging.WARNING)
    print_headings(
        *("strategy", "requests of 128k", "kvfill ms", "vLLM scheduling ms"),
        *("vLLM block hashing ms", "kvfill / scheduling"),
    )
    for strategy in ("constant", "random"):
        for count in (64, 256):
            runs = [measure(strategy, count) for _ in range(3)]
            ours, scheduling, hashing = map(statistics.median, zip(*runs, strict=True))
            times = (f"{each * 1000:.0f}" for each in (ours, scheduling, hashing))
            print_row(strategy, count, *times, f"{ours / scheduling:.2f}")


if __name__ == "__main__":
    main()
