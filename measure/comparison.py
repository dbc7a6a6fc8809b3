"""The measurements behind `kvfill compare`."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kvfill.cli.console import Screen
from kvfill.core.vllm.offline import OfflineConnector
from kvfill.errors import KVFillError
from kvfill.measure.backends import probes
from kvfill.measure.backends.in_process import Engine
from kvfill.measure.timing import Run, head_start, run_batch
from kvfill.measure.verdict import Change, Outcome
from kvfill.plugins.discovery import PREFILL


class Probed(NamedTuple):
    run: Run
    non_finite_logits: int | None
    distinct_experts: float | None


def require_room(engine: Engine, prompts: Sequence[list[int]], output_len: int) -> None:
    shares = [engine.largest_batch(len(prompt) + output_len - 1) for prompt in prompts]
    largest, limit = min(shares)
    if not largest or sum(1 / fit for fit, _ in shares) > 1 + 1e-9:
        raise KVFillError(
            f"{len(prompts)} prompts decoding together exceed {limit}; --count {largest} would fit"
        )


def compare(
    engine: Engine,
    choices: Mapping[str, object],
    prompts: Sequence[list[int]],
    output_len: int,
    repeats: int,
    screen: Screen,
) -> dict[str, Outcome]:
    """Real prefill's outcome, and then each strategy's."""
    choices = {PREFILL: PREFILL, **choices}
    names = list(choices)
    probed: dict[str, Probed] = {}
    timed: dict[str, list[Run]] = {name: [] for name in names}
    # The same for all, so that every run times the same stretch of output where it can.
    timed_len = output_len + head_start(engine, prompts)

    with screen.progress("Comparing", len(names) * (repeats + 1)) as bar:
        for repeat in range(repeats + 1):
            # Each round starts with another strategy, so that no place in the order is favoured.
            first = repeat % len(names)
            for name in names[first:] + names[:first]:
                bar.show(f"{name}, {f'run {repeat}/{repeats}' if repeat else 'outputs'}")
                engine.use(choices[name])
                engine.on_connectors(OfflineConnector.wipe_cache)  # No run may see another's cache.
                if not repeat:
                    probed[name] = _probe(engine, prompts, output_len)
                elif (run := run_batch(engine, prompts, timed_len)).step_ms:
                    timed[name].append(run)
                else:
                    raise KVFillError(
                        f"with {name}, the prompts never decoded together: raise --output-len or "
                        "lower --count"
                    )
                bar.advance()
        bar.show("Compared")
    return {name: _outcome(name, probed, timed) for name in names}


def _probe(engine: Engine, prompts: Sequence[list[int]], output_len: int) -> Probed:
    engine.on_workers(probes.attach)
    run = run_batch(engine, prompts, output_len, partial(engine.on_workers, probes.count_experts))
    seen = engine.on_workers(probes.detach)
    rows = [non_finite for non_finite, _ in seen if non_finite is not None]
    experts = [count for _, counts in seen for count in counts]
    return Probed(run, max(rows, default=None), statistics.fmean(experts) if experts else None)


def _outcome(name: str, probed: Mapping[str, Probed], timed: Mapping[str, list[Run]]) -> Outcome:
    runs, outputs = timed[name], probed[name].run

    def change(measure: str) -> Change | None:
        real, filled = ([getattr(run, measure) for run in timed[each]] for each in (PREFILL, name))
        return None if name == PREFILL else Change.between(real, filled)

    same = [
        ours == theirs
        for pair in zip(outputs.token_ids, probed[PREFILL].run.token_ids, strict=True)
        for ours, theirs in zip(*pair, strict=True)
    ]
    return Outcome(
        ttft_ms=statistics.median(statistics.fmean(run.first_token_ms) for run in runs),
        tpot_ms=statistics.median(run.tpot_ms for run in runs),
        step_ms=statistics.median(run.median_step_ms for run in runs),
        tpot_change=change("tpot_ms"),
        step_change=change("median_step_ms"),
        token_agreement=statistics.fmean(same),
        accepted_tokens=int(outputs.counts.get("accepted", 0)) if outputs.speculative else None,
        drafted_tokens=int(outputs.counts.get("drafted", 0)) if outputs.speculative else None,
        distinct_experts=probed[name].distinct_experts,
        non_finite_logits=probed[name].non_finite_logits,
        prefilled_tokens=outputs.prefilled_tokens,
        preemptions=max(run.preemptions for run in (outputs, *runs)),
        fidelity="+".join(sorted(outputs.fidelities)) or None,
    )
