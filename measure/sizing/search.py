"""Which trial to run next. It takes less traffic for a replica to be no harder to hold."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

# Among many replicas, noise hides a difference of less than this.
RESOLUTION = 0.04
# More traffic is tried in steps of this factor, and at most `MAX_GROWTH` times what has passed.
STEP, MAX_GROWTH = 1.1, 8
# No trial with more traffic is begun after so many in all.
ENOUGH_TRIALS = 6


class Setting(NamedTuple):
    replicas: int
    multiple: float = 1.0  # of the traffic


Outcomes: TypeAlias = Sequence[tuple[Setting, bool]]  # whether each passed, in the order of time
Expects: TypeAlias = Callable[[Setting], bool]  # whether it is expected to pass


def bracket(outcomes: Outcomes) -> tuple[int, int | None]:
    """The most replicas that failed, or 0, and the fewest above them that passed."""
    plain = [(each.replicas, passed) for each, passed in outcomes if each.multiple == 1]
    bad = max((replicas for replicas, passed in plain if not passed), default=0)
    return bad, min((replicas for replicas, _ in plain if replicas > bad), default=None)


def answer(outcomes: Outcomes) -> int | None:
    """Once it has passed twice, and slightly fewer replicas have failed."""
    bad, good = bracket(outcomes)
    if good is None or good - bad > _stride(good):
        return None
    return good if sum(passed for each, passed in outcomes if each.replicas == good) > 1 else None


def next_setting(outcomes: Outcomes, expects: Expects, most: int, spent: int) -> Setting | None:
    """`most` replicas give each session its own. `spent` trials have been run, void ones too."""
    bad, good = bracket(outcomes)
    if bad >= most:
        return None
    if good is None or good - bad > _stride(good):
        return Setting(_next_replicas(outcomes, expects, bad, good, most))
    is_confirmed = answer(outcomes) is not None
    # A trial with more traffic confirms the answer too, if it passes.
    if spent + (not is_confirmed) < ENOUGH_TRIALS and (more := _more(outcomes, expects, bad, good)):
        return more
    return None if is_confirmed else Setting(good)


def _stride(replicas: int) -> int:
    return max(1, round(replicas * RESOLUTION))


def _next_replicas(
    outcomes: Outcomes, expects: Expects, bad: int, good: int | None, most: int
) -> int:
    least, highest = (
        min(bad + _stride(bad), most),
        most if good is None else good - _stride(good),
    )
    # Each time that the forecast errs to the same side, it is trusted less.
    results = [passed for each, passed in reversed(outcomes) if each.multiple == 1]
    streak = next((at for at, each in enumerate(results) if each != results[0]), len(results))
    if streak > 1:
        factor = 2 ** ((streak - 1) / 2)
        middle = most if good is None else (bad + good) // 2
        if results[0] and good:
            highest = min(highest, max(middle if bad else 1, math.floor(good / factor)))
        else:
            least = max(least, min(middle, math.ceil(bad * factor)))
    options = range(min(least, highest), highest + 1)
    return options[_first(lambda at: expects(Setting(options[at])), len(options) - 1)]


def _more(outcomes: Outcomes, expects: Expects, bad: int, good: int) -> Setting | None:
    """With one replica it closes in on the limit. With several, that lies below one fewer."""
    tried = [
        (round(math.log(each.multiple, STEP)), passed)
        for each, passed in outcomes
        if each.replicas == good and each.multiple > 1
    ]
    if bad and tried:
        return None
    failed = min((steps for steps, passed in tried if not passed), default=math.inf)
    held = max((steps for steps, _ in tried if steps < failed), default=0)
    ceiling = math.log(good / bad, STEP) if bad else held + math.log(MAX_GROWTH, STEP) + 1
    options = range(held + 1, math.ceil(min(failed, ceiling) - 1e-6))

    def setting(at: int) -> Setting:
        return Setting(good, round(STEP ** options[at], 2))

    expected = _first(lambda at: not expects(setting(at)), len(options))
    if len(tried) > 1 and failed == math.inf:  # It has twice held more than was expected.
        expected = min(max(expected, 3 * (len(tried) - 1)), len(options))
    elif len(tried) > 1 and tried[-1][1] == tried[-2][1]:
        expected = (len(options) + 1) // 2
    return setting(max(0, expected - 1)) if options and (expected or not bad) else None


def _first(holds: Callable[[int], bool], otherwise: int) -> int:
    """The least number below `otherwise` for which it holds. Small ones are the quicker to try."""
    low, high = 0, 1
    while high < otherwise and not holds(high - 1):
        low, high = high, 2 * high
    return bisect.bisect_left(range(otherwise), True, low, min(high, otherwise), key=holds)
