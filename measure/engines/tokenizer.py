"""Turns a prompt file into the tokens that a server would see, and checks them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.engines.chat import ChatRenderer
from kvfill.measure.engines.flags import EngineFlags, cause_of
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.inputs.files import PromptFile
from kvfill.text import counted

# Over all the prompts, which are held as lists.
MAX_TOKENS = 1 << 26
# The tokens this near to a cut in a text may differ from those of the whole.
CUT_MARGIN_TOKENS = 1024
USUAL_CHARS_PER_TOKEN = 5


class Encoder(ExitStack):
    """Tokenizes no more of a prompt than is wanted."""

    def __init__(self, flags: EngineFlags) -> None:
        super().__init__()
        self._flags = flags

    def tokens(self, entry: Prompt, most: int, special: bool = True) -> list[int]:
        """Its first `most` tokens."""
        if entry.token_ids is not None:
            return entry.token_ids[:most]
        try:
            if entry.chat is None:
                return self._start_of(entry.text or "", most, special)[1][:most]
            messages = [self._shortened(message, most) for message in entry.chat["messages"]]
            return self._chats.render(entry.chat | {"messages": messages}, most)
        except Exception as error:
            raise KVFillError(f"{entry.where}: cannot tokenize it: {cause_of(error)}") from error

    @cached_property
    def _chats(self) -> ChatRenderer:
        return self.enter_context(closing(ChatRenderer(self._flags)))

    def _start_of(self, text: str, most: int, special: bool) -> tuple[str, list[int]]:
        """Enough of the text to settle its first `most` tokens, and the tokens of that."""
        enough = most + CUT_MARGIN_TOKENS
        chars = enough * USUAL_CHARS_PER_TOKEN
        while True:
            tokens = list(self._flags.tokenizer.encode(text[:chars], add_special_tokens=special))
            if chars >= len(text) or len(tokens) >= enough:
                return text[:chars], tokens
            chars *= 2

    def _shortened(self, message: dict[str, Any], most: int) -> dict[str, Any]:
        def start(text: str) -> str:
            is_long = len(text) > most * USUAL_CHARS_PER_TOKEN
            return self._start_of(text, most, False)[0] if is_long else text

        content = message.get("content")
        if not content or message["role"] == "assistant":  # A template may drop its reasoning.
            return message
        if isinstance(content, str):
            return message | {"content": start(content)}
        return message | {"content": [part | {"text": start(part["text"])} for part in content]}


def tokenize(
    file: PromptFile,
    flags: EngineFlags,
    context: int | None,
    most: int | None,
    output_len: int,
    say: Callable[[str], object],
) -> list[list[int]]:
    """Up to `most` prompts, each of which leaves room for `output_len` tokens."""
    max_length = flags.model_config.max_model_len
    longest = min(context or max_length + 1, max_length + 1)
    prompts: list[list[int]] = []
    too_short, first_too_short, total = 0, "", 0
    with Encoder(flags) as encoder:
        if file.is_corpus and context:
            found = _cut_corpus(file, encoder, longest)
        else:
            found = ((entry.where, encoder.tokens(entry, longest)) for entry in file.prompts())
        for where, tokens in found:
            _require_in_vocabulary(tokens, flags, where)
            if len(tokens) + output_len > max_length:
                length = f"{len(tokens)} or more" if len(tokens) > max_length else len(tokens)
                raise KVFillError(
                    f"{where}: the prompt's {length} tokens, and {output_len} to generate, are "
                    f"over the model's length of {max_length}; --context cuts prompts"
                )
            if len(tokens) < 2:
                too_short, first_too_short = too_short + 1, first_too_short or where
                continue
            if (total := total + len(tokens)) > MAX_TOKENS:
                raise KVFillError(
                    f"{file.path} holds too many tokens: the limit is {MAX_TOKENS:,}; "
                    "--count reads only its start"
                )
            prompts.append(tokens)
            if len(prompts) == most:
                break
    say(file.summary(len(prompts) + too_short))
    if file.left_out.counts:
        say(f"Left out {file.left_out.in_words(file.path)}.")
    if too_short:
        say(
            f"Left out {counted(too_short, 'prompt')} with no user turn or under two tokens, "
            f"first {first_too_short}."
        )
    if not prompts:
        raise KVFillError(f"{file.path} holds no prompt of {context or 2} tokens")
    return prompts


def whole_prompts(flags: EngineFlags, entries: Iterable[Prompt]) -> Iterator[list[int]]:
    """One that is over the model's length is cut just beyond it."""
    with Encoder(flags) as encoder:
        for entry in entries:
            tokens = encoder.tokens(entry, flags.model_config.max_model_len + 1)
            _require_in_vocabulary(tokens, flags, entry.where)
            yield tokens


def _require_in_vocabulary(tokens: list[int], flags: EngineFlags, where: str) -> None:
    vocab = flags.model_config.get_vocab_size()
    if outside := [token for token in tokens if not 0 <= token < vocab]:
        raise KVFillError(
            f"{where}: token {outside[0]} is outside the vocabulary, which is 0 to {vocab - 1}"
        )


def require_count(prompts: list[list[int]], count: int | None, file: PromptFile) -> None:
    if count and len(prompts) < count:
        raise KVFillError(f"--count is {count}, but {file.path} gives only {len(prompts)}")


def _cut_corpus(
    file: PromptFile, encoder: Encoder, context: int
) -> Iterator[tuple[str, list[int]]]:
    """Consecutive prompts of exactly `context` tokens, each opened as the model expects."""
    opening = encoder.tokens(Prompt(str(file.path), text=""), 1)
    stream = itertools.chain.from_iterable(
        encoder.tokens(Prompt(where, text=piece), MAX_TOKENS, special=False)
        for where, pieces in file.texts()
        for piece in _ending_a_line(pieces)
    )
    while (
        len(tokens := opening + list(itertools.islice(stream, context - len(opening)))) == context
    ):
        yield str(file.path), tokens


def _ending_a_line(pieces: Iterator[str]) -> Iterator[str]:
    """So that a file's last word does not run into the next file's first."""
    last = next(pieces)
    for piece in pieces:
        yield last
        last = piece
    yield last.removesuffix("\n") + "\n"
