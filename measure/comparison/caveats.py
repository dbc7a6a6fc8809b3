"""Caveats about a comparison."""

from kvfill.measure.caveats import Kind


class ComparisonKind(Kind):
    OWN_PASSAGES = (
        "{name}: it ran on its own passages, at your prompts' lengths, so part of any difference "
        "is one between texts. Without --prompts, every run has the same text."
    )
    EXPERTS_UNCOUNTED = (
        "Experts were not counted: this model's layers choose them out of the probe's sight."
    )
    LOGITS_UNCHECKED = (
        "Logits were not checked: this engine computes them out of the probe's sight."
    )
