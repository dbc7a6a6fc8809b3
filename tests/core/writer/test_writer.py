import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies

from kvfill.core.writer import Buffers, Targets, Transfer, Writer, cpu_kernel, torch_path, writer
from kvfill.core.writer.staging import Stager
from tests.support.transfers import assert_same_as_torch, assert_writes_past_4_gib, random_step

CPU = torch.device("cpu")
SEEDS = strategies.integers(0, 1 << 32)


def run_python(code):
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@given(SEEDS)
def test_the_torch_path_writes_each_page_and_nothing_else(seed):
    def page_by_page(transfers):
        for each in transfers:
            which = each.which.expand_as(each.offsets)
            for target, view in enumerate(each.targets.views):
                for page, row in enumerate(each.rows):
                    source = each.buffers.tensors[which[target, page]][each.offsets[target, page] :]
                    view[row] = source[: view[0].numel()].view(view.shape[1:])

    assert_same_as_torch(page_by_page, seed)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("threads", [1, 3])
@settings(max_examples=100)
@given(seed=SEEDS)
def test_the_cpu_kernel_writes_what_the_torch_path_does(seed, threads, streams, monkeypatch):
    monkeypatch.setattr(cpu_kernel, "streaming_is_faster", lambda: streams)
    monkeypatch.setattr(cpu_kernel, "MIN_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_same_as_torch(cpu_kernel.write, seed)


def test_the_cpu_kernel_is_chosen_and_finds_the_engines_threads():
    assert writer.proven_kernel(CPU) is cpu_kernel.write
    assert cpu_kernel._run_on_team is not None


@settings(max_examples=50)
@given(SEEDS)
def test_staged_pieces_write_what_the_torch_path_does(seed):
    def staged(transfers):
        for transfer in transfers:
            stager = Stager(CPU, cpu_kernel.write, int(transfer.targets.page_bytes.max()) * 2)
            for piece in stager.stage(transfer):
                assert piece.num_bytes <= stager.slot_bytes
                piece.check_bounds()
                cpu_kernel.write([piece])

    assert_same_as_torch(staged, seed)


def test_the_gpu_kernel_compiles_for_sm_90_with_128_bit_accesses(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from kvfill.core.writer import gpu_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(gpu_kernel.copy_pages, {"table": "*i64", "jobs": "i32"})
    compiled = triton.compile(
        source, GPUTarget("cuda", 90, 32), {"num_warps": gpu_kernel.NUM_WARPS}
    )
    assert compiled.asm["cubin"]
    assert "ld.global.v4.b32" in compiled.asm["ptx"]
    assert "st.global.v4.b32" in compiled.asm["ptx"]


def test_the_cpu_kernel_uses_64_bit_offsets():
    assert_writes_past_4_gib(cpu_kernel.write)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(lambda transfers: None, "other bytes"), (None, "TypeError")]
)
def test_a_kernel_that_fails_its_trial_falls_back_with_a_warning(kernel, cause, monkeypatch, log):
    monkeypatch.setattr(cpu_kernel, "write", kernel)
    assert writer.proven_kernel.__wrapped__(CPU) is torch_path.write
    assert cause in log[0]
    assert "Falling back" in log[0]


@pytest.mark.parametrize(
    ("row", "buffer", "offset"), [(4, 0, 0), (-1, 0, 0), (0, 1, 0), (0, 0, 9), (0, 0, -1)]
)
def test_nothing_is_written_if_any_transfer_is_out_of_bounds(row, buffer, offset):
    memory, (good, *_) = random_step(0)
    before = memory.clone()
    targets = Targets([torch.zeros(4, 1, 1, 8, dtype=torch.uint8)])
    buffers = Buffers([torch.ones(16, dtype=torch.uint8)])
    bad = Transfer(targets, torch.tensor([row]), buffers, *torch.tensor([[[buffer]], [[offset]]]))
    with pytest.raises(IndexError):
        Writer([good.targets, targets], from_host=False).write([good, bad])
    assert torch.equal(memory, before)


def test_the_benchmark_runs_with_only_torch():
    code = """
import sys
for name in ("vllm", "pydantic", "pluggy", "numba", "rich"):
    sys.modules[name] = None
sys.argv = "fill --mib 4 --requests 2 --repeats 1 --shapes mamba-hybrid".split()
from benchmarks.fill import main
main()
"""
    shown = run_python(code)
    assert "the built-in connector is left out" in shown
    assert shown.count("| mamba-hybrid |") == 4


def test_the_benchmark_runs_beside_the_built_in_connector(monkeypatch, capsys):
    from benchmarks.fill import main

    arguments = "fill --mib 4 --requests 2 --repeats 1 --shapes mamba-hybrid mla --layout LBNHC"
    monkeypatch.setattr(sys, "argv", arguments.split())
    main()
    rows = [line for line in capsys.readouterr().out.splitlines() if "| 2 |" in line]
    assert [row.count("x |") for row in rows] == [1, 1, 0, 0] * 2
