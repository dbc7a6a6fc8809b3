"""The CPU's kernel for stitching, and what the writer checks before either kernel runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies

from kvfill.core.writer import TokenLayout, Writer, bus, cpu_kernel, cpu_moves, trials
from kvfill.core.writer import moves as m
from tests.support.transfers import (
    assert_keeps_every_value,
    assert_moves_as_torch,
    random_layout,
    random_moves,
)

LAYOUT = TokenLayout(2, 16, 32, torch.bfloat16, pairs=8)


# Each layout is compiled, so they are few.
@pytest.mark.parametrize(
    "layout", [random_layout(seed, transposed=seed % 4 == 0) for seed in range(12)], ids=range(12)
)
@settings(max_examples=8)
@given(seed=strategies.integers(0, 1 << 32), threads=strategies.sampled_from([1, 3]))
def test_it_writes_what_the_torch_path_does(layout, seed, threads, monkeypatch):
    monkeypatch.setattr(cpu_kernel, "MIN_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_moves_as_torch(cpu_moves.move, seed, layout)


@pytest.mark.parametrize("dtype", m.KEY_TYPES[1:], ids=str)
def test_it_rounds_every_value_as_torch_does(dtype):
    assert_keeps_every_value(cpu_moves.move, dtype)


@pytest.mark.parametrize(
    ("mover", "cause"),
    [
        (lambda moves: None, "other bytes"),
        (lambda moves: trials.torch_path.move(replace(moves, turns=-moves.turns)), "other bytes"),
        (None, "TypeError"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(mover, cause, monkeypatch, log):
    monkeypatch.setattr(cpu_moves, "move", mover)
    assert trials.proven_mover.__wrapped__(bus.HOST, LAYOUT) is None
    assert cause in log[0]
    assert "Falling back" in log[0]


def in_run(field, value):
    def change(moves):
        moves.runs[0, field] = value
        return moves

    return change


@pytest.mark.parametrize(
    "change",
    [
        *(in_run(field, -1) for field in range(m.RUN_FIELDS)),
        in_run(m.ROW, 5),
        in_run(m.TARGET_SLOT, 16),
        in_run(m.SOURCE_SLOT, 16),
        in_run(m.COUNT, 17),
        in_run(m.TURN, 4),
        lambda moves: replace(moves, sources=moves.sources + 3),
        lambda moves: replace(moves, which=moves.which + 3),
        lambda moves: replace(moves, offsets=moves.offsets + (1 << 20)),
        lambda moves: replace(moves, offsets=np.full_like(moves.offsets, 2)),
        lambda moves: replace(moves, turns=moves.turns[..., :4]),
        lambda moves: replace(moves, layout=LAYOUT._replace(heads=3)),
        lambda moves: replace(moves, layout=LAYOUT._replace(first=17)),
    ],
)
def test_nothing_is_written_if_a_move_is_out_of_bounds(change):
    memory, good = random_moves(0, LAYOUT)
    writer = Writer([good.targets], from_host=False)
    assert writer.prepare_moves(good.targets, LAYOUT)
    with pytest.raises((IndexError, ValueError)):
        writer.write([good, change(random_moves(0, LAYOUT)[1])])
    assert not memory.any()
