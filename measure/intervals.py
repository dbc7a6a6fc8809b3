"""95% intervals over repeats. They are taken on logarithms, since timing noise is relative."""

import math
import statistics
from collections.abc import Sequence

from kvfill.measure.results import Change

# Student's t for a two-sided 95% interval, by degrees of freedom. Between entries the next
# lower one applies, which errs on the wide side.
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262}
T_95 |= {11: 2.201, 14: 2.145, 19: 2.093, 29: 2.045, 59: 2.001}


def relative_margin(estimate: float, values: Sequence[float]) -> float:
    """The interval runs from the estimate over 1 + this, to the estimate times 1 + this.

    Student's interval is about the mean of the values. An estimate such as a median lies a little
    off that, and its interval is wider by as much.
    """
    t = T_95[max(degrees for degrees in T_95 if degrees < len(values))]
    deviation = statistics.stdev(math.log(value) for value in values)
    offset = abs(math.log(estimate / statistics.geometric_mean(values)))
    return math.expm1(offset + t * deviation / math.sqrt(len(values)))


def paired_change(real: Sequence[float], filled: Sequence[float]) -> Change:
    """Each repeat is paired with the real prefill beside it, which cancels slow drift."""
    ratios = [after / before for before, after in zip(real, filled, strict=True)]
    ratio = statistics.geometric_mean(ratios)
    factor = 1 + relative_margin(ratio, ratios)
    low, high = ratio / factor - 1, ratio * factor - 1
    return Change(estimate=ratio - 1, low=low, high=high, measurable=not low <= 0 <= high)
