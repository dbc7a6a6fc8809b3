"""kvfill knows which of vLLM's names it needs, and notices when one that it probes for is gone."""

import ast
import dataclasses
import importlib
import importlib.util
import json
import re
from pathlib import Path

import pytest
import vllm

from kvfill.cli.commands import check
from kvfill.cli.main import main
from kvfill.core.vllm import requirement
from kvfill.core.vllm.features import CONNECTOR, REAL_KV, REPLAY
from kvfill.errors import MissingVLLMError
from kvfill.measure.engines.features import CHATS, CHECKED_KV, FEATURES, IN_PROCESS
from tests.support.installed import IS_NEWEST
from tests.support.processes import ROOT

SOURCES = [
    ast.parse(file.read_text())
    for folder in ("core/vllm", "measure", "cli")
    for file in (ROOT / folder).rglob("*.py")
]
SPECS, LAYERS = "v1/kv_cache_interface.py", "model_executor/layers"
# Where the newest vLLM has each name that kvfill asks for with `getattr` or `hasattr`, or as text.
PROBED = {
    SPECS: "kv_cache_specs global_kv_cache_groups manager_cls sliding_window_reach split_states "
    "kv_quant_mode num_kv_heads tp_replicated max_tp_shards cache_role cache_dtype_str "
    "model_version kv_head_major_slots shapes",
    "v1/core/single_type_kv_cache_manager.py": "zeroes_new_blocks",
    "v1/request.py": "skip_reading_external_kv",
    "v1/engine/__init__.py": "packed_logprobs",
    "v1/executor/multiproc_executor.py": "is_failed",
    "v1/attention/backends/cpu_attn.py": "isa",
    "v1/attention/backends/flashinfer.py": "nvfp4_fa2",
    "v1/attention/backends/registry.py": "MINIMAX_M3_SPARSE CUTLASS_MSA TRITON_MSA",
    "v1/worker/worker_base.py": "execute_model sample_tokens",
    "distributed/kv_transfer/kv_connector/v1/base.py": "restore_kv_caches",
    "distributed/kv_transfer/kv_connector/v1/multi_connector.py": "sub_connectors",
    "tokenizers/protocol.py": "eos_token_id",
    "config/cache.py": "resolved_gpu_memory_utilization",
    "config/compilation.py": "decode_cudagraph_capture_request_sizes cudagraph_capture_sizes "
    "max_cudagraph_capture_size",
    "config/speculative.py": "draft_model_config draft_lm_head_quantization n_predict "
    "index_share_for_mtp_iteration",
    "compilation/decorators.py": "do_not_compile",
    "renderers/base.py": "set_chat_template_config",
    "model_executor/models/interfaces.py": "_tower_model_names",
    "model_executor/models/deepseek_v2.py": "topk_tokens",
    f"{LAYERS}/sparse_attn_indexer.py": "wk_weights_proj",
    "models/deepseek_v4/attention.py": "compress_ratio indexer",
    "models/nemotron_shortcut/nvidia/sdsa/backend.py": "NEMOTRON_SHORTCUT_SDSA_INDEXER",
    f"{LAYERS}/attention/attention.py": "_k_scale_float impl kv_cache kv_cache_dtype "
    "get_attn_backend kv_sharing_target_layer_name sliding_window",
    f"{LAYERS}/attention/chunked_local_attention.py": "attention_chunk_size",
    f"{LAYERS}/attention/mla_attention.py": "use_sparse W_K W_UK_T W_UK_T_dcp_qrep W_UV_dcp",
    f"{LAYERS}/attention/static_sink_attention.py": "sink_len",
    f"{LAYERS}/fused_moe/routed_experts.py": "expert_map_manager",
    f"{LAYERS}/fused_moe/router/fused_moe_router.py": "prepare_monolithic_logits",
    f"{LAYERS}/fused_moe/runner/moe_runner.py": "_apply_quant_method router",
    f"{LAYERS}/linear.py": "input_size_per_partition output_partition_sizes",
    f"{LAYERS}/rotary_embedding/base.py": "cos_sin_cache",
    f"{LAYERS}/rotary_embedding/phi3_long_rope_scaled_rope.py": "use_long_rope "
    "long_short_cos_sin_cache",
}
ONLY_IN_OLDER_RELEASES = {"state_alignment"}
NOT_VLLMS = {"tool_calls", "verbose", "csv_path", "is_kvfill", "prompts", "uncached_prompt_tokens"}
NOT_VLLMS |= {"_fntab"}  # llvmlite's


def nodes_of(kind):
    return (node for tree in SOURCES for node in ast.walk(tree) if isinstance(node, kind))


def test_every_probed_name_is_listed():
    probed = {
        call.args[1].value
        for call in nodes_of(ast.Call)
        if ast.unparse(call.func) in ("getattr", "hasattr")
        and isinstance(call.args[1], ast.Constant)
    }
    assert probed - {*" ".join(PROBED.values()).split(), *NOT_VLLMS} == ONLY_IN_OLDER_RELEASES


def defined_in(file):
    """By its source, since many of these files can be imported only with a GPU's libraries."""
    for node in ast.walk(ast.parse((Path(vllm.__file__).parent / file).read_text())):
        if isinstance(node, ast.FunctionDef | ast.Constant):
            yield vars(node).get("name") or node.value
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield vars(node).get("id") or node.attr


@pytest.mark.skipif(
    not IS_NEWEST, reason="an older release lacks some, which is why they are probed"
)
@pytest.mark.parametrize("file", PROBED)
def test_no_probed_name_is_gone_from_the_newest_vllm(file):
    assert set(PROBED[file].split()) - set(defined_in(file)) == set()


def needed_by(feature):
    for module, names in feature.names.items():
        yield from ((module, name.split(".")[0]) for name in re.split(r"[ |]", names))
    for base in feature.builds_on:
        yield from needed_by(base)


def test_every_name_that_is_imported_belongs_to_a_feature():
    for_types = {
        each for block in nodes_of(ast.If) if ast.unparse(block.test) == "TYPE_CHECKING"
        for each in block.body
    }  # fmt: skip
    imported = {
        (node.module, alias.name)
        for node in nodes_of(ast.ImportFrom)
        if node.module.partition(".")[0] == "vllm" and node not in for_types
        for alias in node.names
    }
    needed = {pair for feature in FEATURES for pair in needed_by(feature)}
    modules = {tuple(module.rsplit(".", 1)) for module, _ in needed}
    assert imported - needed - modules == set()


def test_check_lists_that_every_feature_works(capsys):
    assert main(["check", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [each["lacks"] for each in listed["features"]] == [[]] * len(FEATURES)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (
            "vllm.model_executor.layers.rotary_embedding",
            "_ROPE_DICT",
            [REPLAY, REAL_KV, CHECKED_KV],
        ),
        ("vllm.utils.gpu_sync_debug", "gpu_sync_allowed", [REAL_KV, CHECKED_KV]),
        ("vllm.renderers.online_renderer", "OnlineRenderer", [CHATS]),
    ],
)
def test_a_missing_name_stops_only_what_needs_it(owner, name, broken, monkeypatch, capsys):
    monkeypatch.delattr(importlib.import_module(owner), name)
    with pytest.raises(MissingVLLMError, match=rf"vLLM {vllm.__version__} lacks {owner}\.{name}"):
        requirement.require(*broken)
    requirement.require(CONNECTOR, IN_PROCESS)
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line[7:].partition(":")[0] for line in lines if line.startswith("BROKEN")] == [
        feature.what for feature in broken
    ]


def test_a_field_or_an_attribute_of_instances_counts_as_a_name():
    present = "Request.block_hashes Request.gone|Request.num_tokens"
    feature = requirement.Feature(
        "it", {"vllm.v1.request": f"{present} Request.gone", "vllm.no": ""}
    )
    assert list(feature.lacks()) == [
        "vllm.v1.request.Request.gone",
        "vllm.no (No module named 'vllm.no')",
    ]


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [("0.36.1+cu130", False), ("dev", False), ("0.37.0rc1", True), ("1.0.0", True)],
)
def test_a_newer_vllm_is_named_beside_an_error_of_the_connector(version, is_newer, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ZeroDivisionError) as raised:
        requirement.naming_an_untested_vllm(lambda: 1 / 0)()
    assert (version in "".join(vars(raised.value).get("__notes__", ""))) == is_newer


def test_check_asks_vllm_about_a_key_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(check, "TRANSFER_KEYS", ["kv_connector", "kv_role"])
    assert "kv_port" in {field.name for field in dataclasses.fields(vllm.config.KVTransferConfig)}
    config = {"kv_connector": "KVFillConnector", "kv_role": "kv_both", "kv_port": 1}
    assert main(["check", json.dumps(config)]) == 0
