"""Caveats about what the cache held."""

from kvfill.measure.caveats import Kind


class FillKind(Kind):
    SYNTHETIC_FILL = "A synthetic fill can measure this model wrong, because {why}. {remedy}"
    NOT_RECORDED = (
        "The recording lacks {lacking} of the {total} prompts, so they are not "
        "replayed whole. Add them with `kvfill record` and the same --prompts and --context."
    )
    OTHER_TEXT = (
        "The server stitches passages, but the prompts are not their text, which n-gram drafting "
        "reads and the first step continues: give its folder with --recording."
    )
    NOT_EXACT = (
        "{name} IS NOT EXACT: after a replay, the next token's logprobs differ from a real "
        "prefill's by more than this engine's own rounding."
    )
    EXACTNESS_UNCHECKED = (
        "{name} was not checked against a real prefill: that needs room for two more tokens, and "
        "finite logprobs."
    )
