"""vLLM's real scheduler, planner and allocator around a connector. Only the model is absent."""

import copy
import dataclasses
import functools
import inspect
import itertools
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support import groups as kv
from tests.support import modules
from tests.support.tokens import prompt_of

try:
    from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
except ImportError:
    from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups

POISON = 0xFF  # NaN in every float format, and no byte of 0.015 in any of them
LAYOUTS = [layout.name for layout in interface.KVCacheLayout]
MAX_LENGTH = 1 << 18
SAMPLED = 7

load_general_plugins()
kv_cache_utils.init_none_hash(sha256)


@functools.cache
def model_config():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(
            Path(__file__).parents[1] / "data/tiny-models/llama.json", f"{folder}/config.json"
        )
        overrides = {"max_position_embeddings": MAX_LENGTH}
        return configs.ModelConfig(folder, skip_tokenizer_init=True, hf_overrides=overrides)


def make_config(
    extra=None, connector="KVFillConnector", module=None, max_num_seqs=256, token_budget=8192
):
    return configs.VllmConfig(
        model_config=copy.copy(model_config()),
        scheduler_config=configs.SchedulerConfig(
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=token_budget,
            max_model_len=MAX_LENGTH,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        kv_transfer_config=configs.KVTransferConfig(
            kv_connector=connector,
            kv_connector_module_path=module,
            kv_role="kv_both",
            kv_connector_extra_config={} if extra is None else extra,
        ),
    )


class Rig:
    def __init__(
        self,
        groups=None,
        extra=None,
        *,
        layout="LBHNC",
        num_blocks=64,
        reserved_blocks=None,
        storage_per_layer=False,
        prefix_caching=False,
        cache_dtype="auto",
        parallel=None,
        lookahead=0,
        async_scheduling=False,
        device="cpu",
        with_worker=True,
        **connector,
    ):
        self.groups = groups or [kv.attention()]
        self.config = config = make_config(extra, **connector)
        cache = config.cache_config
        cache.kv_cache_layout, cache.cache_dtype = layout, cache_dtype
        cache.enable_prefix_caching = prefix_caching
        cache.num_gpu_blocks = cache.num_gpu_blocks_override = num_blocks
        cache.block_size = min(group.block_size for group in self.groups)
        cache.mamba_cache_mode = "align" if prefix_caching else "none"
        for key, value in (parallel or {}).items():
            setattr(config.parallel_config, key, value)
        config.parallel_config.world_size = config.parallel_config.tensor_parallel_size
        built = [group.build(index) for index, group in enumerate(self.groups)]
        self.kv_cache_config = get_kv_cache_config_from_groups(config, built, num_blocks)
        self.kv_cache_config.kv_cache_layout = layout
        self._reservation = self.kv_cache_config
        if reserved_blocks:  # As an extensible cache: more blocks are allocated than committed.
            cache.num_gpu_blocks_override = reserved_blocks
            self._reservation = get_kv_cache_config_from_groups(config, built, reserved_blocks)

        for_scheduler = self._planned_for_scheduler()
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(for_scheduler, config)
        stats = {"log_stats", "collect_stats"} & set(inspect.signature(Scheduler).parameters)
        self.scheduler = (AsyncScheduler if async_scheduling else Scheduler)(
            config,
            for_scheduler,
            StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=hash_size,
            **dict.fromkeys(stats, True),
        )
        self.scheduler.num_lookahead_tokens = lookahead
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256)
        self.receipts = {}
        self.metrics = {}
        self._serial = itertools.count()
        if with_worker:
            self._allocation = layout, storage_per_layer, device
            self.caches = self.allocate()
            self.poison()
            self.attention_groups = {
                index: modules.bind(config, group, built[index].layer_names, self.caches)
                for index, group in enumerate(self.groups)
                if group.modules
            }
            self.worker = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, self.kv_cache_config
            )
            self.worker.register_kv_caches(self.caches)

    def _planned_for_scheduler(self):
        own = self.kv_cache_config
        if not kv.PLANS_WHOLE_MODEL:
            return kv_cache_utils.generate_scheduler_kv_cache_config([own])
        # vLLM's planner sets these. It cannot be called here, since it would regroup the layers.
        whole = [each.changed(on_this_worker=True).build(i) for i, each in enumerate(self.groups)]
        own.global_kv_cache_groups = tuple(whole)
        own.needs_kv_cache_zeroing = own.has_mamba_layers or own.has_mixed_precision_kv_cache
        return dataclasses.replace(own, kv_cache_tensors=[], kv_cache_groups=whole)

    def allocate(self):
        layout, storage_per_layer, device = self._allocation
        caches = allocate_kv_cache(
            self._reservation,
            torch.device(device),
            interface.KVCacheLayout[layout],
            [group.kernel_block_size or group.block_size for group in self.groups],
        )
        if storage_per_layer:
            # As an extensible cache does it: layers that overlay each other still share.
            storages = {}
            for name, view in caches.items():
                size = len(view) * view.stride(0) * view.element_size()
                storage = storages.setdefault(view.data_ptr(), torch.zeros(size, dtype=torch.uint8))
                caches[name] = storage.view(view.dtype).as_strided(view.shape, view.stride())
        return caches

    def memory(self, caches=None):
        """Every byte behind the caches, padding included."""
        return torch.cat(_storages(caches or self.caches)).cpu()

    def poison(self):
        for storage in _storages(self.caches):
            storage.fill_(POISON)

    def layers(self, group=0, caches=None):
        names = self.kv_cache_config.kv_cache_groups[group].layer_names
        return [(caches or self.caches)[name] for name in names]

    def request(self, prompt, max_tokens=4, sampling=None, **fields):
        prompt = prompt_of(prompt, next(self._serial)) if isinstance(prompt, int) else prompt
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling or {})
        fields = {"sampling_params": params, "pooling_params": None} | fields
        return Request(f"r{next(self._serial)}", prompt, block_hasher=self.hasher, **fields)

    def add(self, *args, **kwargs):
        request = self.request(*args, **kwargs)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt_all(self):
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def table(self, request, group=0):
        return self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group]

    def start_step(self):
        """Schedule, and let the worker load. `finish_step` stands in for the forward pass."""
        return self.load(self.scheduler.schedule())

    def load(self, output):
        output.sampling = {
            name
            for name in output.num_scheduled_tokens
            if not self.scheduler.requests[name].is_prefill_chunk
        }
        # It crosses a process boundary in a real engine.
        self.worker.bind_connector_metadata(
            pickle.loads(pickle.dumps(output.kv_connector_metadata))
        )
        self.worker.start_load_kv(None)
        return output

    def finish_step(self, output):
        self.worker.wait_for_save()
        self.worker.clear_connector_metadata()
        names = list(output.num_scheduled_tokens)
        fields = {
            "req_ids": names,
            "req_id_to_index": {name: index for index, name in enumerate(names)},
            "sampled_token_ids": [[SAMPLED] * (name in output.sampling) for name in names],
            "kv_connector_output": KVConnectorOutput(
                kv_connector_stats=self.worker.get_kv_connector_stats()
            ),
        }
        known = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
        result = ModelRunnerOutput(**{key: fields[key] for key in fields.keys() & known})
        for outputs in self.scheduler.update_from_output(output, result).values():
            for each in outputs.outputs:
                if each.kv_transfer_params:
                    self.receipts[each.request_id] = each.kv_transfer_params["kvfill"]
            stats = (outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats) or {}
            for key, amount in stats.get("KVFillConnector", stats).items():
                self.metrics[key] = self.metrics.get(key, 0) + amount
        return output

    def step(self):
        return self.finish_step(self.start_step())

    def run(self):
        for _ in range(10_000):
            if not self.scheduler.has_requests():
                return
            self.step()
        raise AssertionError("the requests never finished")

    def mask_of(self, blocks_by_group):
        """Which bytes of `memory()` belong to these blocks, found without kvfill's help."""
        marks = self.allocate()
        for index, blocks in blocks_by_group.items():
            group = self.groups[index]
            split = group.block_size // (group.kernel_block_size or group.block_size)
            rows = [block * split + i for block in blocks for i in range(split)]
            for spec, tensor in zip(group.specs, self.layers(index, marks), strict=False):
                for part in kv.states_of(spec, tensor) if group.manager == "Mamba" else [tensor]:
                    part.view(torch.uint8)[rows] = 1
        return self.memory(marks).bool()

    def assert_wrote(self, blocks_by_group):
        """Every byte of these blocks has changed since `poison`, and no other."""
        written, expected = self.memory() != POISON, self.mask_of(blocks_by_group)
        assert not (written & ~expected).any(), "bytes outside the blocks were written"
        assert not (expected & ~written).any(), "bytes of the blocks were not written"

    def pages(self, request, columns, group=0):
        """The request's first blocks, as `[layers, blocks, heads, slots, content]`."""
        return torch.stack(
            [layer[self.table(request, group)[:columns]] for layer in self.layers(group)]
        )


def _storages(caches):
    storages = {view.untyped_storage().data_ptr(): view for view in caches.values()}
    return [
        torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
        for view in storages.values()
    ]
