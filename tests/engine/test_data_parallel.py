"""`kvfill bench --data-parallel-size`, which starts a server of its own."""

import json
import os
import signal
import tempfile
from functools import partial

import psutil
import pytest

from kvfill.measure import load
from tests.support.engines import NGRAM, flags_for
from tests.support.processes import kvfill
from tests.support.servers import serving

pytestmark = pytest.mark.engine

FLAGS = flags_for("llama", "-dp", "2", "--api-server-count", "1", "--max-num-seqs", "2")
TIMING = ["--output-len", "8", "--repeats", "1"]


@pytest.fixture
def tmp_path(tmp_path):
    """Its `tmp` is a folder whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory() as short:
        (tmp_path / "tmp").symlink_to(short)
        yield tmp_path


def watch(folder, stop_at=None):
    """Notes the command's processes at each progress, and may terminate it at one."""
    from kvfill.cli.console import Screen

    show = Screen.show

    def noting(self, progress):
        with (folder / "pids").open("a") as file:
            print(*(child.pid for child in psutil.Process().children(True)), file=file)
        if progress.message == stop_at:
            signal.raise_signal(signal.SIGTERM)
        show(self, progress)

    Screen.show = noting
    tempfile.tempdir = os.environ["TMPDIR"] = str((folder / "tmp").resolve())


def assert_nothing_is_left(folder):
    pids = set(map(int, (folder / "pids").read_text().split()))
    assert len(pids) >= 4
    assert not any(map(psutil.pid_exists, pids))
    left = (folder / "tmp").resolve().rglob("*")
    assert [path for path in left if path.is_socket() or path.name.startswith("kvfill-")] == []


@pytest.mark.both_engines
@pytest.mark.slow
def test_two_ranks_decode_a_trace_on_real_kv_with_no_prefill(tiny, tmp_path):
    trace = [{"input_length": length, "output_length": 21} for length in (90, 190)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, trace)))
    auto = json.dumps({"name": "auto", "passages": 4, "passage_tokens": 48})
    done = kvfill(
        *("bench", tiny("llama"), *FLAGS, *TIMING, "--prompts", tmp_path / "t.jsonl"),
        *("--strategy", auto, "--speculative-config", NGRAM, "--json", tmp_path / "r.json"),
        *("--batch", "4,5", "--max-tpot-ms", "1e6", "--explain"),
        before=partial(watch, tmp_path),
    )
    assert done.code == 0, done.err
    assert_nothing_is_left(tmp_path)
    result = load(tmp_path / "r.json")
    assert {(p.context, p.fidelity, p.prefilled_tokens) for p in result.points} == {
        (150, "stitched", 0)
    }
    assert [(each.batch, each.limited_by) for each in result.max_batch] == [(4, "--max-num-seqs")]
    assert not any("between the ranks" in warning for warning in result.warnings)
    assert "no_access_to_explain" in [caveat.kind for caveat in result.caveats]
    described = result.provenance
    assert (described.devices, described.data_parallel_size, described.url) == (2, 2, None)
    assert (described.num_speculative_tokens, bool(described.attention_backend)) == (3, True)
    assert described.strategy_reason.startswith("real, because")


@pytest.mark.latest_only
@pytest.mark.slow
def test_expert_parallel_runs_and_sigterm_keeps_its_points_and_warnings(tiny, tmp_path):
    done = kvfill(
        *("bench", tiny("moe"), "--enable-expert-parallel", *FLAGS, *TIMING),
        *("--context", "40", "--batch", "2,4", "--strategy", "tests.support.worried:Worried"),
        *("--json", tmp_path / "r.json"),
        before=partial(watch, tmp_path, "context 40, batch 4, run 1"),
    )
    assert done.code == 143, done.err
    assert_nothing_is_left(tmp_path)
    result = load(tmp_path / "r.json")
    assert ([point.batch for point in result.points], result.complete) == ([2], False)
    assert {"from rank 0", "from the scheduler"} <= set(result.warnings)
    assert (result.provenance.expert_parallel, result.points[0].prefilled_tokens) == (True, 0)


def answer_for_nvml():
    from tests.support import known_clock

    known_clock.answer_for_nvml(lambda seconds: 697_000)


@pytest.mark.latest_only
@pytest.mark.slow
def test_a_server_of_ours_tells_its_graphs_its_power_and_its_own_step(tiny, tmp_path):
    """With vLLM's default of a front end for each rank, whose metrics must then add up."""
    from tests.support.known_clock import flags_with

    graphs = {"mode": "FULL_DECODE_ONLY", "max_decode_cudagraph_capture_requests": 2}
    done = kvfill(
        *("bench", tiny("llama"), "-dp", "2", *flags_with(step_ms=30, is_gpu=True, graphs=graphs)),
        *("--context", "40", "--batch", "4,6", "--repeats", "1", "--json", tmp_path / "r.json"),
        before=answer_for_nvml,
    )
    assert done.code == 0, done.err
    result = load(tmp_path / "r.json")
    found = [(point.cuda_graph, point.power_w, point.clock_mhz) for point in result.points]
    assert found == [(True, 697, 1830), (False, 697, 1830)]
    assert min(point.engine_step_ms for point in result.points) > 30 / 2
    (message,) = [each.message for each in result.caveats if each.kind == "past_cuda_graphs"]
    assert message.startswith("At context 40, batch 6, ")
    assert "2 requests for each rank or stage, so 4 in all" in message
    assert message.endswith("raise -cc.max_decode_cudagraph_capture_requests.")


@pytest.mark.latest_only
@pytest.mark.slow
def test_ranks_that_share_experts_make_their_own_real_kv(tiny, tmp_path):
    auto = json.dumps({"name": "auto", "passages": 2, "passage_tokens": 48})
    done = kvfill(
        *("bench", tiny("moe"), "--enable-expert-parallel", *FLAGS, *TIMING, "--strategy", auto),
        *("--context", "150", "--batch", "2", "--json", tmp_path / "r.json"),
    )
    assert done.code == 0, done.err
    result = load(tmp_path / "r.json")
    assert [(point.fidelity, point.prefilled_tokens) for point in result.points] == [
        ("stitched", 0)
    ]
    assert result.provenance.expert_parallel


@pytest.mark.latest_only
@pytest.mark.slow
@pytest.mark.parametrize(("model", "together"), [("llama", False), ("moe", True)])
def test_a_receipt_tells_whether_the_ranks_step_together(model, together, tiny, tmp_path):
    with serving(tiny(model), {"strategy": "random"}, tmp_path, *FLAGS) as server:
        params = {"kvfill": {"scheduler": True}}
        answer = server.complete(prompt=[5] * 8, max_tokens=1, kv_transfer_params=params)
    assert answer["kv_transfer_params"]["kvfill"]["scheduler"]["ranks_step_together"] == together
