"""Caveats about a comparison."""

from kvfill.measure.caveats import Kind


class ComparisonKind(Kind):
    EXPERTS_UNCOUNTED = (
        "Experts were not counted: this model's layers choose them out of the probe's sight."
    )
    LOGITS_UNCHECKED = (
        "Logits were not checked: this engine computes them out of the probe's sight."
    )
