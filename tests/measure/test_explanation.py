"""A step's time in parts, a device's limit, and how an explanation is kept and shown."""

import base64
import csv
import html
import importlib.util
import re
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvfill.cli.main import main
from kvfill.measure import load
from kvfill.measure.commands import page_of, ranking_of, report_of
from kvfill.measure.explain.bandwidth import pieces_of
from kvfill.measure.explain.caveats import ExplanationKind
from kvfill.measure.explain.kernels import part_of
from kvfill.measure.explain.parts import Span, less_the_profilers_time, parts_ms
from kvfill.measure.explain.result import Explanation
from kvfill.measure.sweep.csv import to_csv
from tests.support.scripted import ScriptedBackend, sweep

MS = 10**6
H200 = Path(__file__).parents[1] / "data/h200-llama-8b-kernels.csv"
ATTENTION, PRODUCT, ALL_REDUCE = "flash_fwd_kernel", "nvjet_tst", "ncclDevKernel_AllReduce_Sum"


def test_the_h200s_kernels_leave_little_as_other():
    points = defaultdict(Counter)
    for row in csv.DictReader(H200.read_text().splitlines()):
        points[row["context"], row["batch"]][part_of(row["kernel"])] += float(row["us_a_step"])
    assert len(points) == 4
    assert all(parts["other"] < 0.05 * parts.total() for parts in points.values())
    # The kernels of FlashAttention, of the new token's KV, and of their tables.
    attention = 8051.6 + 84.9 + 1.8 + 73.9 + 5.5 + 2.6
    products = 1899.0 + 1005.0 + 533.1 + 361.3 + 264.0 + 128.5 + 3.2
    parts = points["8192", "32"]
    assert (parts["attention"], parts["matrix_products"]) == pytest.approx((attention, products))


# Each is in vLLM 0.35's compiled libraries, or in DeepGEMM's source.
@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("attention", "void flash::flash_fwd_splitkv_mla_kernel<Flash_fwd_kernel_traits_mla<576"),
        ("attention", "void vllm::topKPerRowDecode<512, true>(float const*, int const*)"),
        ("attention", "void vllm::sampled_topk::sampled_topk_kernel<2048>(float const*)"),
        ("attention", "void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 64u, 128u>"),
        ("attention", "void (anonymous namespace)::gdn_decode_16bit_kernel<__nv_bfloat16>"),
        ("experts", "void marlin_moe_wna16::Marlin<1125899906909960l, 128, 1, 8, 4>"),
        ("experts", "void vllm::moe::topkGating<8, 128, 4, 16, 32, int>(float const*)"),
        ("experts", "void deep_gemm::sm90_fp8_gemm_1d2d_impl<132u, (deep_gemm::GemmType)2, float>"),
        ("matrix_products", "void deep_gemm::sm90_fp8_gemm_1d2d_impl<(deep_gemm::GemmType)0>"),
        ("matrix_products", "void marlin::Marlin<1125899906909960l, 128, 1, 8, 4>"),
        ("communication", "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>"),
        ("communication", "void vllm::mnnvl::twoshotAllreduceKernel<8, __nv_bfloat16>"),
        ("sampling", "void vllm::apply_repetition_penalties_kernel<float>(float*)"),
        ("norms_and_activations", "void vllm::rotary_embedding_kernel<c10::BFloat16, true>"),
        (
            "experts",
            "bmm_E2m1_E2m1E2m1_Fp32_t128x8x512_s4_et128x8_m128x8x64_swiGlu_dynBatch_sm100f",
        ),
        ("experts", "void tensorrt_llm::kernels::cutlass_kernels::doActivationKernel<half>"),
        ("experts", "void cutlass_kernels::computeStridesTmaWarpSpecializedKernel<half>"),
        ("norms_and_activations", "mhc_pre_big_fuse_tilelang_kernel"),
        ("norms_and_activations", "void hy_v4_ihc::pre_kernel<4>"),
        ("norms_and_activations", "_hc_combine_kernel"),
        ("norms_and_activations", "hc_head_fuse_tilelang_kernel"),
        ("norms_and_activations", "_silu_mul_per_token_group_quant_fp8_colmajor"),
        ("matrix_products", "void per_token_group_quant_8bit_kernel<__nv_bfloat16>"),
        ("matrix_products", "void vllm::dynamic_per_token_scaled_fp8_quant_kernel_strided<half>"),
        (
            "matrix_products",
            "kernel_cutlass_vllmmodel_executorkernelslinearcute_dsl_ll_bf16_dotprod",
        ),
        ("matrix_products", "kernel_cutlass_vllmmodelsopscute_dslkda_skinny_gemmKdaSkinnyGemm"),
        ("attention", "kernel_cutlass_vllmmodelskimi_k3nvidiacutedslkdastreamKdaStream_object_at"),
        ("attention", "_gqa_sparse_decode_kernel"),
        ("attention", "_sparse_decode_split"),
        ("attention", "_kpool_decode_update_batched_kernel"),
        ("attention", "_build_flashinfer_mixed_sparse_indices_kernel"),
        ("other", "void vllm::vocab_embedding::vocab_parallel_embedding_kernel<int>"),
        ("other", "void sm100::fwd_prod_v2::attn_res_fwd_online_v2_kernel<4>"),
        ("other", "triton_poi_fused__to_copy_bmm_cat_cos_mul_sin_transpose_2"),
    ],
)
def test_a_name_is_not_taken_for_what_it_resembles(part, name):
    assert part_of(name) == part


@pytest.mark.parametrize(
    ("file", "part"),
    [
        ("model_executor/layers/fused_moe/fused_moe.py", "experts"),
        ("model_executor/layers/mamba/ops/mamba_ssm.py", "attention"),
        ("model_executor/layers/mamba/ops/causal_conv1d.py", "attention"),
        ("third_party/flash_linear_attention/ops/fused_recurrent.py", "attention"),
        ("v1/attention/ops/triton_unified_attention.py", "attention"),
        ("v1/attention/ops/triton_decode_attention.py", "attention"),
        ("v1/sample/ops/topk_topp_triton.py", "sampling"),
        ("v1/worker/gpu/sample/gumbel.py", "sampling"),
    ],
)
def test_the_installed_vllms_triton_kernels_are_recognised(file, part):
    source = (Path(importlib.util.find_spec("vllm").origin).parent / file).read_text()
    kernels = re.findall(r"^def (\w*kernel\w*)\(", source, re.MULTILINE)
    launched = {name for name in kernels if re.search(rf"{name}\[|kernel={name}", source)}
    # This one serves experts that compute nothing, and its name does not tell.
    launched.discard("compute_identity_kernel")
    assert {name: part_of(name) for name in launched} == dict.fromkeys(launched, part) != {}


def one_step(*spans, is_gpu=True, **options):
    """Of 10 ms. Each span is a name, and its start and end in ms."""
    spans = [Span(name, start * MS, end * MS) for name, start, end in spans]
    parts = parts_ms(spans, [0, 10 * MS], is_gpu, **options)
    return {part: ms for part, ms in parts.items() if ms}


def test_a_pipelines_wait_for_another_stage_is_idle():
    waits = ("ncclDevKernel_SendRecv(ncclDevComm*)", 0, 5), ("ncclDevKernel_Broadcast_RING", 8, 10)
    spans = *waits, (PRODUCT, 5, 7), (ALL_REDUCE, 7, 8)
    assert one_step(*spans, is_stage=True) == {"idle": 7, "matrix_products": 2, "communication": 1}
    assert one_step(*spans) == {"matrix_products": 2, "communication": 8}


def test_streams_share_their_overlap_and_hidden_communication_costs_nothing():
    parts = one_step((ATTENTION, -1, 4), (PRODUCT, 2, 6), (ALL_REDUCE, 5, 8), ("new", 9, 12))
    assert parts == {
        "attention": 3,
        "matrix_products": 3,
        "communication": 2,
        "idle": 1,
        "other": 1,
    }


def test_on_a_cpu_the_outermost_known_operator_decides():
    spans = ("Torch-Compiled Region", 0, 9), ("vllm::unified_attention_with_output", 1, 5)
    parts = one_step(*spans, ("aten::bmm", 2, 4), ("aten::mm", 6, 8), is_gpu=False)
    assert parts == {"attention": 4, "matrix_products": 2, "other": 3, "idle": 1}


@pytest.mark.parametrize(
    ("bare_ms", "idle"), [([8, 8, 8, 8, 90], 2), ([5] * 5, 0), ([12] * 5, 4), ([8] * 4, 4)]
)
def test_what_the_profiler_adds_is_taken_off_the_idle_time_alone(bare_ms, idle):
    parts = less_the_profilers_time({"attention": 6, "idle": 4}, bare_ms)
    assert parts == {"attention": 6, "idle": idle}


def test_a_gpu_that_lags_its_host_and_a_stalled_step_change_nothing():
    starts = [0, 10, 20, 30, 90, 100]
    spans = [Span(ATTENTION, (at + 7) * MS, (at + 15) * MS) for at in [-10, *starts]]
    spans[4] = Span(ATTENTION, 87 * MS, 95 * MS)
    parts = parts_ms(spans, [at * MS for at in starts], is_gpu=True)
    assert (parts["attention"], parts["idle"]) == (8, 2)


NAMES = st.sampled_from([ATTENTION, PRODUCT, ALL_REDUCE, "new"])


@given(st.lists(st.tuples(NAMES, st.integers(-3, 12), st.integers(0, 8))), st.booleans())
def test_each_instant_is_counted_once(spans, is_gpu):
    parts = one_step(*((name, at, at + ms) for name, at, ms in spans), is_gpu=is_gpu)
    assert sum(parts.values()) == pytest.approx(10)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BHLNC"])
def test_the_limit_is_measured_on_committed_memory_and_no_byte_twice(layout):
    from tests.support import groups
    from tests.support.rig import Rig

    rig = Rig([groups.attention(), groups.window()], layout=layout, reserved_blocks=256)
    for memory in rig.memory():
        memory.zero_()
    committed = [cache[:64].view(torch.uint8) for cache in rig.caches.values()]
    for view in committed:
        view.fill_(1)
    pieces = list(pieces_of(committed, 1 << 30))
    assert sum(map(len, pieces)) >= committed[0].numel() / 2
    for piece in pieces:
        assert piece.eq(1).all()
        piece.view(torch.int64).zero_()
    assert sum(map(len, pieces_of(committed, 1024))) == 1024


def as_on_an_h200(point, mix, output_len):
    assert (mix.context, output_len) == (point.context, 32)
    if point.batch == 2:
        return Explanation(kv_bytes=10**6), [ExplanationKind.WEIGHT_BYTES_UNKNOWN(why="of this")]
    parts = {"attention": 6.3, "matrix_products": 3.2, "<b>new</b>": 0.4, "experts": 0, "idle": 0.1}
    rates = {"achieved_gb_per_s": 3800, "peak_gb_per_s": 4200}
    return Explanation(weight_bytes=15 * 10**9, kv_bytes=23 * 10**9, parts_ms=parts, **rates), []


SENTENCE = (
    "At context 8, batch 1, attention is 63% of the step, and the step moves 15.0 GB of weights "
    "and 23.0 GB of KV, at 3.80 of the device's 4.20 TB/s."
)


def test_every_point_is_timed_and_saved_before_any_is_explained():
    backend, saved = ScriptedBackend(), []

    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(backend, lambda told: saved.append(told.result), explain=interrupted, batches=[1, 2])
    assert (saved[-1].complete, [point.batch for point in saved[-1].points]) == (True, [1, 2])
    assert saved[-1].warnings[-1].endswith("not all were explained: kvfill was stopped first.")


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_files_keep_an_explanation_and_report_shows_it(suffix, tmp_path, capsys):
    result = sweep(ScriptedBackend(), explain=as_on_an_h200, batches=[2, 1])
    path = tmp_path / f"r.{suffix}"
    path.write_text(to_csv(result) if suffix == "csv" else result.model_dump_json())
    assert load(path).points == result.points
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "* At context 8, batch 2, the bytes of weights are not given, because of this.",
        SENTENCE,
        "At context 8, batch 2, the step moves 1.00 MB of KV.",
    ]


def test_of_many_points_the_terminal_explains_each_contexts_answer():
    backend = ScriptedBackend(lambda batch: batch)
    settings = {"contexts": [8, 16], "batches": range(1, 9), "max_tpot_ms": 5.5}
    notes = report_of(sweep(backend, explain=as_on_an_h200, **settings)).notes
    assert [note[:22] for note in notes if note.startswith("At context")] == [
        "At context 8, batch 5,",
        "At context 16, batch 5",
    ]


def test_a_page_has_the_sentence_and_one_stacked_plot():
    explained, plain = sweep(ScriptedBackend(), explain=as_on_an_h200), sweep(ScriptedBackend())
    page = page_of(ranking_of({"a": explained, "b": plain}))
    (image,) = re.findall(r'base64,([^"]*)" alt="Where a step', page)
    words = set(ElementTree.fromstring(base64.b64decode(image)).itertext())
    assert {"attention", "<b>new</b>", "idle time", "3.80 of 4.20 TB/s"} <= words
    assert "experts" not in words
    assert (SENTENCE in html.unescape(page), "<b>" in page, page.count("Parts of a step")) == (
        True,
        False,
        1,
    )
