"""A hybrid model's admission: vLLM's zeroing of new blocks and the fill, timed together."""

import argparse
import logging

import torch

from benchmarks.measuring import median_seconds, print_headings, print_row
from tests.support import groups as kv
from tests.support.modules import Module, backend
from tests.support.rig import Rig

LAYERS, BLOCK = 4, 64
PAGE = {"block_size": BLOCK, "num_kv_heads": 8, "head_size": 128}
PAGE_BYTES = BLOCK * 8 * 2 * 128 * 2


def zeroer_of(rig, device):
    """vLLM's own, as its model runner builds it. The CPU's came with vLLM 0.35."""
    if device.type == "cpu":
        from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer as Zeroer
    else:
        from vllm.v1.worker.utils import KVBlockZeroer as Zeroer
    context = rig.config.compilation_config.static_forward_context
    return Zeroer(device, rig.attention_groups[0], [BLOCK], context, rig.kv_cache_config.num_blocks)


def admission(strategy, requests, mib, device):
    """The steps to time, and the blocks that are zeroed with and without the saving."""
    blocks = (mib << 20) // (LAYERS * PAGE_BYTES * requests)
    modules = [Module(backend("ATTENTION")) for _ in range(LAYERS)]
    attention = kv.attention(layers=LAYERS, **PAGE).changed(modules=modules)
    groups = [attention, kv.mamba(LAYERS, page_size_padded=PAGE_BYTES)]
    rig = Rig(groups, {"strategy": strategy}, num_blocks=(blocks + 1) * requests + 1, device=device)
    admitted = [rig.add(blocks * BLOCK) for _ in range(requests)]
    left = rig.start_step().new_block_ids_to_zero or []
    new = [block for request in admitted for block in rig.table(request)]
    zeroer, memory = (
        zeroer_of(rig, device),
        torch.zeros(mib << 19, dtype=torch.bfloat16, device=device),
    )

    def zero_and_fill(block_ids):
        zeroer.zero_block_ids(block_ids)
        rig.worker.start_load_kv(None)

    steps = {
        "twice": lambda: zero_and_fill(new),
        "once": lambda: zero_and_fill(left),
        "plain write": lambda: memory.fill_(0.015),
    }
    return steps, len(new), len(left)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--mib", type=int, default=512, help="of attention blocks in the step")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print_headings(
        *("strategy", "new blocks", "still zeroed", "zero all and fill, ms"),
        *("as kvfill does it, ms", "times as fast", "against a plain write"),
    )
    for strategy in ("constant", "random"):
        steps, new, left = admission(strategy, args.requests, args.mib, device)
        twice, once, plain = median_seconds(steps, args.repeats, device).values()
        times = f"{twice * 1000:.0f}", f"{once * 1000:.0f}"
        print_row(strategy, new, left, *times, f"{twice / once:.1f}", f"{plain / once:.2f}")


if __name__ == "__main__":
    main()
