import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies

from kvfill.core.writer import (
    Bank,
    Banks,
    BankTransfer,
    Buffers,
    Place,
    Targets,
    Transfer,
    Writer,
    bus,
    cpu_kernel,
    cpu_moves,
    torch_path,
    trials,
    writer,
)
from tests.support.transfers import (
    EVERYWHERE,
    assert_same_as_torch,
    assert_writes_past_4_gib,
    random_step,
)

CPU = torch.device("cpu")
SEEDS = strategies.integers(0, 1 << 32)


def run_python(code):
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@given(SEEDS)
def test_the_torch_path_writes_each_page_and_nothing_else(seed):
    def source_of(each, target, index):
        if isinstance(each, BankTransfer):
            bank, word = each.banks.banks[target], int(each.words[target % len(each.words), index])
            pick = word * bank.factor >> 32 & bank.mask if bank.factor else word
            return bank.buffer[pick // bank.granule * bank.step :]
        at = target, index if each.sources is None else each.sources[index]
        which = np.broadcast_to(each.which, each.offsets.shape)
        return each.buffers.tensors[which[at]][each.offsets[at] :]

    def page_by_page(transfers):
        for each in transfers:
            for target, view in enumerate(each.targets.views):
                for index, row in enumerate(each.rows):
                    source = source_of(each, target, index)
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
    assert trials.proven_kernel(CPU) is cpu_kernel.write
    assert cpu_kernel._run_on_team is not None


@settings(max_examples=50)
@given(seed=SEEDS)
def test_staged_pieces_write_what_the_torch_path_does(seed, monkeypatch):
    monkeypatch.setattr(bus, "reaches", lambda device: True)
    monkeypatch.setattr(writer, "SLOT_BYTES", 1)

    def checked(transfers):
        for each in transfers:
            if len(each.rows):  # No row need want a staged page.
                each.check_bounds()
            assert isinstance(each, BankTransfer) or not each.buffers.is_pageable[each.which].any()
        cpu_kernel.write(transfers)

    def write(transfers):
        Writer([each.targets for each in transfers], from_host=True).write(transfers)

    monkeypatch.setattr(writer, "proven_kernel", lambda device: checked)
    assert_same_as_torch(write, seed, places=EVERYWHERE)


def test_staging_gathers_on_several_threads_though_torch_has_one(monkeypatch):
    monkeypatch.setattr(bus, "reaches", lambda device: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    targets = Targets([torch.zeros(8, 1, 1, 1 << 20, dtype=torch.uint8)])
    made, claim = Writer([targets], from_host=True, threads=3), cpu_kernel._claim_shares
    together, threads = threading.Barrier(3, timeout=60), set()

    def claim_together(*arguments):
        threads.add(threading.get_ident())
        together.wait()
        claim(*arguments)

    monkeypatch.setattr(cpu_kernel, "_claim_shares", claim_together)
    monkeypatch.setattr(cpu_kernel, "_run_on_team", lambda *_: pytest.fail("OpenMP's team ran"))
    pages, rows = Buffers([torch.ones(8 << 20, dtype=torch.uint8)]), np.arange(8)
    made.write([Transfer(targets, rows, pages, np.array([[0]]), rows[None] << 20)])
    assert len(threads) == 3
    assert targets.views[0].all()


def test_the_cpu_kernels_use_64_bit_offsets():
    assert_writes_past_4_gib(cpu_kernel.write, cpu_moves.move)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(lambda transfers: None, "other bytes"), (None, "TypeError")]
)
def test_a_kernel_that_fails_its_trial_falls_back_with_a_warning(kernel, cause, monkeypatch, log):
    monkeypatch.setattr(cpu_kernel, "write", kernel)
    assert trials.proven_kernel.__wrapped__(CPU) is torch_path.write
    assert cause in log[0]
    assert "Falling back" in log[0]


EIGHT_BYTES = Targets([torch.zeros(4, 1, 1, 8, dtype=torch.uint8)])
TWO_PAGES = torch.ones(16, dtype=torch.uint8)


def located(row=0, buffer=0, offset=0, source=0):
    arrays = np.array([[[buffer]], [[offset]]])
    return Transfer(EIGHT_BYTES, np.array([row]), Buffers([TWO_PAGES]), *arrays, np.array([source]))


def picked(row=0, word=0):
    banks = Banks(EIGHT_BYTES, [Bank(TWO_PAGES, step=8, granule=3)])
    return BankTransfer(banks, np.array([row]), np.array([[word]]))


@pytest.mark.parametrize(
    ("make", "field", "last"),
    [
        (located, "row", 3),
        (located, "buffer", 0),
        (located, "offset", 8),
        (located, "source", 0),
        (picked, "row", 3),
        (picked, "word", 5),
    ],
)
def test_nothing_is_written_if_any_transfer_is_out_of_bounds(make, field, last):
    memory, (good, *_) = random_step(0)
    write = Writer([good.targets, EIGHT_BYTES], from_host=False).write
    for outside in (-1, last + 1):
        with pytest.raises(IndexError):
            write([good, make(**{field: outside})])
    assert not memory.any()
    write([good, make(**{field: last})])


def test_a_hash_that_could_pick_outside_its_bank_is_refused_up_front():
    Banks(EIGHT_BYTES, [Bank(TWO_PAGES, step=8, factor=5, mask=1)])
    with pytest.raises(IndexError):
        Banks(EIGHT_BYTES, [Bank(TWO_PAGES, step=8, factor=5, mask=3)])


def test_a_buffer_on_another_device_is_refused():
    elsewhere = Buffers([TWO_PAGES.to("meta")], [Place.DEVICE])
    with pytest.raises(ValueError, match="another device"):
        replace(located(), buffers=elsewhere).check_bounds()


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
