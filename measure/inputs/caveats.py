"""Caveats about the prompts."""

from kvfill.measure.caveats import Kind


class InputKind(Kind):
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
    FEW_PASSAGES = (
        "Some requests of a batch end with the same text, as the recording has too few passages "
        "for it. They are more alike than real traffic, so an MoE step uses fewer experts. "
        "Record more, or give `real` more `passages`."
    )
