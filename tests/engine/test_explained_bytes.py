"""The bytes of a step against counts by hand, on vLLM's own modules and KV specs.

Weights and KV take two bytes a number. The batch is of two requests, of 50 and 300 tokens.
"""

import pytest
import torch

from kvfill.measure.explain.step import Step, Uncountable
from tests.support.by_hand import (
    ATTENTION,
    EXPERT,
    HEAD,
    HIDDEN,
    KV,
    LLAMA,
    MLP,
    MOE_LESS_EXPERTS,
    NORM,
    ROW,
)
from tests.support.processes import in_process

pytestmark = [pytest.mark.engine, pytest.mark.both_engines]

STEP = Step([50, 300])
WITH_3_DRAFTS = Step([50, 300], tokens_per_request=4)
LATENT = 512 + 64
FLOAT32_STATE = {"mamba_ssm_cache_dtype": "float32"}


def named(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type, **fields}


GEMMA_2 = named(
    "Gemma2ForCausalLM",
    "gemma2",
    head_dim=32,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
)
LLAMA_4 = named(
    "Llama4ForCausalLM", "llama4_text", head_dim=32, attention_chunk_size=64, num_local_experts=4
)
SPARSE = {"q_lora_rank": 128, "index_topk": 16, "index_n_heads": 32, "index_head_dim": 128}
DEEPSEEK_V4 = named(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    **SPARSE,
    **{"head_dim": 512, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 128},
    **{"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "sliding_window": 128},
    **{"hc_mult": 4, "hc_sinkhorn_iters": 2, "hc_eps": 1e-6, "num_hash_layers": 0},
    **{"swiglu_limit": 10.0, "compress_rope_theta": 160000, "rope_theta": 10000},
    **{"norm_topk_prob": True, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"},
    rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def take_inventories():
    from vllm.model_executor.layers.attention import Attention

    from kvfill.measure.explain.inventory import inventory_of
    from kvfill.measure.explain.weights import expert_bytes, expert_layers, weights_of
    from tests.support.loaded import allow_sparse_attention, loaded, unprepared

    workers = {
        **{name: loaded(name) for name in ("llama", "sliding-window", "mla", "moe")},
        "mamba": loaded("mamba2-hybrid", **FLOAT32_STATE),
        "shared expert": loaded("linear-attention-hybrid", **FLOAT32_STATE),
        "tied": loaded("llama", {"tie_word_embeddings": True}),
        "no head": loaded("llama", GEMMA_2),
        "chunked": loaded("llama", LLAMA_4),
        "one group": loaded("sliding-window", disable_hybrid_kv_cache_manager=True),
        "gptq": loaded("llama", {"quantization_config": GPTQ}),
        "v4": loaded("mla", DEEPSEEK_V4, unprepared, kv_cache_dtype="fp8", block_size=256),
    }
    allow_sparse_attention()
    sparse = named("DeepseekV32ForCausalLM", "deepseek_v32", **SPARSE)
    workers["sparse"] = loaded("mla", sparse)
    found = {name: inventory_of(worker) for name, worker in workers.items()}

    llama, moe = workers["llama"], workers["moe"]
    model, layers = llama.get_model(), llama.get_model().model.layers
    found["stages"] = [weights_of(model, is_first, not is_first) for is_first in (True, False)]
    model.visual, model._tower_model_names = torch.nn.Linear(64, 64), ("visual",)
    found["tower"] = inventory_of(llama)
    # As vLLM plans it: such a layer has no spec of its own.
    sharer, owner = (layers[index].self_attn.attn for index in (3, 2))
    sharer.kv_sharing_target_layer_name = owner.layer_name
    (group,) = llama.model_runner.kv_cache_config.kv_cache_groups
    if hasattr(group, "kv_cache_specs"):
        del group.kv_cache_specs[sharer.layer_name]
    else:
        group.layer_names.remove(sharer.layer_name)
    found["shared kv"] = inventory_of(llama)
    llama.vllm_config.parallel_config.decode_context_parallel_size = 2
    found["dcp"] = inventory_of(llama)
    owner.__class__ = type("NovelAttention", (Attention,), {})
    found["unknown layer"] = inventory_of(llama)
    layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(8, 8)])
    found["unknown experts"] = inventory_of(llama)
    llama.vllm_config.offload_config.uva.cpu_offload_gb = 1
    found["offloaded"] = inventory_of(llama)
    del workers["gptq"].get_model().model.layers[0].mlp.down_proj.qweight
    found["only scales"] = inventory_of(workers["gptq"])

    layer, chosen = expert_layers(moe.get_model())[0], torch.tensor([[3, 9], [9, 15], [-1, 3]])
    found["chosen"] = expert_bytes(layer, chosen)
    layer.routed_experts.expert_map_manager._expert_map = torch.tensor([-1] * 8 + [*range(8)])
    found["chosen of the upper half"] = expert_bytes(layer, chosen)
    return found


@pytest.fixture(scope="module")
def found():
    return in_process(take_inventories)


def bytes_of(inventory, step=STEP):
    return inventory.weight_bytes(step), inventory.kv_bytes(step)


@pytest.mark.parametrize("name", ["llama", "tied", "tower", "shared kv"])
def test_a_dense_model_reads_its_head_and_only_the_rows_that_it_looks_up(found, name):
    assert bytes_of(found[name]) == (2 * (LLAMA + 2 * ROW), 2 * 4 * 350 * KV)


def test_a_model_with_no_head_reads_its_table_in_that_place(found):
    assert found["no head"].weight_bytes(STEP) == 2 * (LLAMA + 4 * 2 * NORM + 2 * ROW)


@pytest.mark.parametrize("name", ["sliding-window", "one group"])
def test_a_windowed_layer_reads_its_window(found, name):
    weights = LLAMA + 4 * (2 * NORM + 2 * 32) + 2 * ROW
    assert bytes_of(found[name]) == (2 * weights, 2 * (3 * (50 + 64) + 350) * KV)
    assert found[name].kv_bytes(WITH_3_DRAFTS) == 2 * (3 * (50 + 67) + 350) * KV


def test_a_chunked_layer_reads_from_its_chunks_start(found):
    assert found["chunked"].kv_bytes(STEP) == 2 * (3 * (50 + 300 - 256) + 350) * KV
    assert found["chunked"].kv_bytes(Step([64, 65])) == 2 * (3 * (64 + 1) + 129) * KV


def test_mla_reads_one_latent_a_token_and_its_absorbed_matrix_once(found):
    attention = HIDDEN * 4 * (128 + 64) + HIDDEN * LATENT + 512 + 512 * 4 * 256 + 4 * 128 * HIDDEN
    weights = 2 * (attention + MLP + 2 * NORM) + NORM + HEAD + 2 * ROW
    assert bytes_of(found["mla"]) == (2 * weights, 2 * 2 * 350 * LATENT)


def test_sparse_attention_reads_its_top_k_and_every_key_of_its_indexer(found):
    queries = HIDDEN * 128 + 128 + 128 * 4 * (128 + 64)
    attention = queries + HIDDEN * LATENT + 512 + 512 * 4 * 256 + 4 * 128 * HIDDEN
    indexer = 128 * 32 * 128 + HIDDEN * (128 + 32) + 2 * (2 * 128)  # Its norm is in float32.
    weights = 2 * (attention + indexer + MLP + 2 * NORM) + NORM + HEAD + 2 * ROW
    keys = 350 * (128 + 4)  # bytes, of fp8 with a scale
    assert bytes_of(found["sparse"]) == (2 * weights, 2 * (2 * 16 * 2 * LATENT + keys))
    assert found["sparse"].kv_bytes(WITH_3_DRAFTS) == 2 * ((50 + 64) * 2 * LATENT + keys)


def test_deepseek_v4_reads_windows_and_compressed_groups(found):
    windows = 3 * 2 * 128 * 584
    groups = 2 * (16 + 1024 // 128) * 584
    keys = 2 * 1024 // 4 * (128 + 4)
    # Values and scores in float32: of overlapping groups, of their indexer, and of large groups.
    compressors = 2 * 2 * 4 * (2 * 2 * 512 + 2 * 2 * 128 + 2 * 512)
    assert found["v4"].kv_bytes(Step([1024] * 2)) == windows + groups + keys + compressors


def test_a_hybrid_reads_and_writes_its_states(found):
    channels = 256 + 2 * 16
    mamba = HIDDEN * (256 + channels + 8) + channels * (4 + 1) + 256 + 256 * HIDDEN + 2 * 8
    weights = 2 * (mamba + ATTENTION) + 4 * (MLP + 2 * NORM) + NORM + HEAD + 2 * ROW
    convolution, matrix = 2 * 3 * channels, 4 * 8 * 32 * 16  # bytes
    pages = 2 * 2 * 350 * KV
    assert bytes_of(found["mamba"]) == (
        2 * weights + 2 * 8 * 4,  # The decay is in float32.
        pages + 2 * 2 * 2 * (convolution + matrix),
    )
    assert found["mamba"].kv_bytes(WITH_3_DRAFTS) == pages + 2 * 2 * (2 * convolution + 5 * matrix)


def test_an_moe_reads_the_experts_that_are_chosen_and_that_its_device_holds(found):
    assert bytes_of(found["moe"]) == (2 * (MOE_LESS_EXPERTS + 2 * ROW), 2 * 2 * 350 * KV)
    assert (found["moe"].has_experts, found["llama"].has_experts) == (True, False)
    assert (found["chosen"], found["chosen of the upper half"]) == (2 * 3 * EXPERT, 2 * 2 * EXPERT)


def test_a_shared_expert_is_read_in_every_step(found):
    gated = ATTENTION + HIDDEN * 4 * 32 + 2 * 32
    linear = HIDDEN * (512 + 256 + 8) + 512 * 4 + 64 + 256 * HIDDEN + 4 + 2 * 4
    sparse_block = 16 * HIDDEN + EXPERT + HIDDEN
    weights = gated + linear + 2 * (sparse_block + 2 * NORM) + NORM + HEAD + 2 * ROW
    state = 2 * 3 * 512 + 4 * 4 * 64 * 64
    assert bytes_of(found["shared expert"]) == (2 * weights, 2 * 350 * KV + 2 * 2 * state)


def test_quantised_weights_count_as_they_are_stored(found):
    matrices = 4 * (ATTENTION + MLP)
    packed, scales, zeros = matrices / 2, matrices / 128 * 2, matrices / 128 / 2
    least = packed + scales + 2 * (LLAMA - matrices + 2 * ROW)
    # 0.32 drops the zero points of symmetric weights, and 0.35 keeps them.
    assert found["gptq"].weight_bytes(STEP) in (least, least + zeros)


def test_only_a_pipelines_first_stage_looks_up_and_only_its_last_has_the_head(found):
    first, last = (stage.bytes_of(passes=1, tokens=2) for stage in found["stages"])
    assert (first, last) == (2 * (LLAMA - HEAD + 2 * ROW), 2 * LLAMA)


def test_each_microbatch_reads_the_weights_but_only_its_own_kv(found):
    step = STEP._replace(microbatches=2)
    assert bytes_of(found["llama"], step) == (2 * (2 * LLAMA + 2 * ROW), 2 * 4 * 350 * KV)


def test_context_parallel_ranks_share_the_tokens(found):
    assert found["dcp"].kv_bytes(STEP) == 2 * 4 * 175 * KV


@pytest.mark.parametrize(
    ("name", "figure", "why"),
    [
        ("unknown layer", "kv_bytes", "which tokens a NovelAttention reads"),
        ("unknown experts", "weight_bytes", "which experts a ModuleList uses"),
        ("offloaded", "weight_bytes", "offloaded to the host"),
        ("only scales", "weight_bytes", "keeps its weights out of sight"),
    ],
)
def test_what_cannot_be_counted_is_not_guessed(found, name, figure, why):
    with pytest.raises(Uncountable, match=why):
        getattr(found[name], figure)(STEP)
