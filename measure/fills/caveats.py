"""Caveats about what the cache held, and about the prompts."""

from kvfill.measure.caveats import Kind


class FillKind(Kind):
    CONNECTOR = "{warning}"  # of the connector or a strategy, in its own words
    SYNTHETIC_FILL = "A synthetic fill can measure this model wrong, because {why}. {remedy}"
    NO_REAL_KV = "Real KV could not be made, though {why}: {error}."
    NOT_RECORDED = (
        "The recording in {folder} lacks {lacking} of the {total} prompts, so they are not "
        "replayed whole. Add them with `kvfill record` and the same --prompts and --context. "
        "kvfill 0.1.0 left blank lines out of text and tools out of chats, so it recorded other "
        "prompts."
    )
    FEW_PASSAGES = (
        "Some requests of a batch end with the same text, as the recording has too few passages "
        "for it. They are more alike than real traffic, so an MoE step uses fewer experts. "
        "Record more, or give `real` more `passages`."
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
    OWN_PASSAGES = (
        "{name}: it ran on its own passages, at your prompts' lengths, so part of any difference "
        "is one between texts. Without --prompts, every run has the same text."
    )
    TILED = "{name}: some prompts are not in the recording, so their KV was tiled."
    PREFILLED = "{name}: {tokens} tokens were really prefilled."
    TRAFFIC_LEFT_OUT = (
        "The mix leaves out {share:.2%} of the decoding in {file}: in {requests}, the context "
        "passes {longest} tokens, the most that --max-model-len leaves room for."
    )
    SHARING_LEFT_OUT = (
        "In {file}, {share:.0%} of the prompts' tokens repeat the start of an earlier request. "
        "Here each request has its own, so a server with prefix caching may need less cache. "
        "`kvfill size` shares them as the trace does."
    )
    PROMPTS_NOT_GROWN = (
        "The prompts of {file} were sent as they are, with a mean of {sent:.0f} tokens. In a "
        "running server they would have grown to {grown:.0f}."
    )
    OTHER_MEAN_LENGTH = "the prompts' mean length is {sent:.0f}, and the file's {mean}"
    PROMPTS_REPEAT = "prompts repeat ({distinct} of {batch} differ), and equal ones share experts"
