"""Which part of a step a GPU's kernel, or a CPU's operator, belongs to, by its name alone.

The names are those of vLLM 0.32 to 0.36 and of the libraries that they call. The first row with
a match decides, whatever the letter case. A name that does not tell its job is left as "other".
"""

import re
from functools import cache

from kvfill.measure.explain.result import Part

# torch.compile names a kernel after every operator near it, so most words in it tell nothing.
COMPILED = r"^triton_(poi|red|per|for)_"

NAMES: list[tuple[Part, list[str]]] = [
    (Part.NORMS, [COMPILED + r".*(_norm|silu|gelu)"]),
    (Part.OTHER, [COMPILED, r"attn_res", r"embedding(?<!rotary_embedding)"]),
    (
        Part.COMMUNICATION,
        [
            *(r"nccl", r"rccl", r"gloo:", r"^c10d::", r"nvshmem", r"mnnvl", r"multimem"),
            *(r"all_?reduce", r"all_?gather", r"reduce_?scatter", r"all_?to_?all"),
            *(r"_a2a_", r"moeA2A"),
            *(r"cross_device_", r"quickreduce", r"lamport", r"Memcpy PtoP", r"^_C::shm_"),
            *(r"deep_ep", r"direct_dcp", r"(dispatch_output_lse|wait_lse_combine)_kernel"),
        ],
    ),
    # Hyper-connections, which mix and normalise the streams between layers.
    (Part.NORMS, [r"(?<![a-z])[mi]?hc(_|::)"]),
    (
        Part.ATTENTION,
        [
            # Full and windowed: FlashAttention, FlashInfer, TensorRT-LLM, Triton and ROCm.
            *(r"attention", r"attn", r"flash_fwd", r"fmha", r"kernel_mha", r"PagedKV"),
            *(r"prepare_varlen_num_blocks", r"MergeStates", r"reduce_segments", r"^_tq_"),
            r"^_fwd(_grouped|_verify)?_(kernel_)?stage[12]",
            # Writing the new token's KV, and finding its place.
            *(r"reshape_(and_)?cache", r"concat_and_cache", r"kv_cache_update", r"KVInsert"),
            *(r"slot_mapping", r"block_table", r"page_indices"),
            # MLA, and sparse attention with its indexer.
            *(r"(?<![a-z])mla", r"(?-i:MLA|Mla)", r"mqa_logits", r"indexer", r"fusedDeepseekV4"),
            *(r"topKPerRow", r"(persistent|cooperative|filtered|sampled)_topk", r"topk_select_"),
            *(r"req_index_to_global", r"mqa_topk", r"hisparse"),
            *(r"sparse_decode", r"_kpool_", r"sparse_indices"),
            # Recurrent layers: Mamba, gated delta nets, Kimi's delta and lightning attention.
            *(r"mamba", r"selective_(scan|state)", r"causal_conv1d", r"short_conv"),
            *(r"(replay|recover)ssm", r"delta_rule", r"(?<![a-z])(gdn|kda)_", r"fused_recurrent"),
            r"(?-i:Kda(?!SkinnyGemm)[A-Z])",  # In CuTe's names a word has no boundary.
        ],
    ),
    (
        Part.EXPERTS,
        [
            *(r"moe", r"expert", r"topkGating", r"(grouped|single_group|dsv4|flat)_topk"),
            *(r"(expand|shuffle)InputRows", r"preprocessTopkId", r"compute_(problem|arg)_s"),
            *(r"_ep_(scatter|gather)", r"eplb_map", r"bitmatrix", r"_combined_routing"),
            # Products of many matrices at once. DeepGEMM tells that in a template's argument.
            *(r"group(ed)?_gemm", r"GroupProblemShape", r"GemmType\)[125]\b", r"matmul_ogs"),
            *(r"^batched_triton_", r"unpermute", r"_topk_(sum|to_local)"),
            r"silu_mul_(fp8_quant_deep_gemm|quant_sorted|token_quant)",
            # TensorRT-LLM's on Blackwell, and FlashInfer's with CUTLASS.
            *(r"^bmm_.*_sm1\d\d", r"doActivationKernel", r"computeStridesTmaWarpSpecialized"),
        ],
    ),
    (
        Part.SAMPLING,
        [
            *(r"sampl(e|ing)", r"gumbel", r"argmax", r"top_?k_?top_?p", r"^_topp_", r"^_min_p_"),
            *(r"^_temperature_", r"penalties", r"logprob", r"topk_log_softmax", r"logit_bias"),
            *(r"bad_words", r"grammar_bitmask", r"rejection", r"post_update", r"RenormProb"),
            *(r"^aten::exponential_$", r"^_(levels|filter)_kernel$"),
        ],
    ),
    (
        Part.MATRIX_PRODUCTS,
        [
            *(r"gemm", r"gemv", r"^nvjet", r"cublas", r"splitKreduce", r"^Cijk_", r"wvSplitK"),
            *(r"marlin", r"machete", r"matmul", r"(_|::)(add|b|badd?b)?mm(_|$)"),
            *(r"^aten::linear$", r"(weight_packed|zentorch)_linear", r"cute_dsl_ll_bf16"),
        ],
    ),
    (
        Part.NORMS,
        [
            *(r"(rms|layer|qk|l2)_?norm", r"rotary_embedding", r"(?<![a-z])m?rope"),
            *(r"_and_mul", r"silu", r"gelu", r"activation_kernel"),
        ],
    ),
    # Quantising a product's input, unless the kernel is also an activation's or a norm's.
    (Part.MATRIX_PRODUCTS, [r"per_token_group_quant", r"scaled_(fp8|int8)_quant"]),
]
# How the stages of a pipeline hand on hidden states and tokens. These spin until their data comes.
BETWEEN_STAGES = re.compile(r"[nr]ccl\w*_(SendRecv|Broadcast)")
PATTERNS = [(part, re.compile("|".join(names), re.IGNORECASE)) for part, names in NAMES]


@cache
def part_of(name: str) -> Part:
    return next((part for part, pattern in PATTERNS if pattern.search(name)), Part.OTHER)
