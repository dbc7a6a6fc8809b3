"""vLLM's built-in DecodeBenchConnector, on the same tensors and blocks."""

import logging

import torch

from tests.support import groups as kv
from tests.support.rig import Rig


def start(workload, strategy):
    # Not before `tests`, which chooses vLLM's platform.
    from vllm.distributed.kv_transfer.kv_connector.v1 import decode_bench_connector as peer

    logging.getLogger("vllm").setLevel(logging.ERROR)
    shape = workload.shape
    sizes = {"block_size": shape.block_size, "num_kv_heads": shape.heads}
    sizes |= {"head_size": shape.key_channels, "head_size_v": shape.value_channels}
    groups = [kv.attention(layers=shape.layers, **sizes)]
    tensors = [view.view(torch.bfloat16) for view in workload.groups[0][1]]
    if shape.states:
        shapes, dtypes = zip(*shape.states, strict=True)
        state = kv.mamba(
            shape.layers, shapes=shapes, dtypes=dtypes, page_size_padded=shape.page_bytes
        )
        groups.append(state)
        size = state.specs[0].state_content_size_bytes
        tensors += list(workload.memory[:, :, None, None, :size].view(torch.int8))
    extra = {"fill_std": 1.0 if strategy == "random" else 0.0}
    rig = Rig(groups, extra, connector="DecodeBenchConnector", with_worker=False)
    worker = peer.DecodeBenchConnector(rig.config, peer.KVConnectorRole.WORKER, rig.kv_cache_config)
    names = [name for group in rig.kv_cache_config.kv_cache_groups for name in group.layer_names]
    worker.register_kv_caches(dict(zip(names, tensors, strict=True)))
    requests = {
        str(request): (tuple(blocks[request].tolist() for blocks, _ in workload.groups), 1)
        for request in range(workload.requests)
    }
    worker.bind_connector_metadata(peer.DecodeBenchConnectorMetadata(requests))
    return lambda: worker.start_load_kv(None)
