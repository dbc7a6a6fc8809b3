"""Turns a prompt file into the tokens that a server would see, and checks them."""

import itertools
from collections.abc import Callable, Iterator

from kvfill.errors import KVFillError
from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.prompts.files import Entry, PromptFile
from kvfill.text import counted

# A corpus is tokenized in pieces of about this many characters, and only as far as it is needed.
PIECE = 1 << 20


def tokenize(
    file: PromptFile,
    flags: EngineFlags,
    context: int | None,
    most: int | None,
    output_len: int,
    say: Callable[[str], object],
) -> list[list[int]]:
    """Up to `most` prompts, each of which leaves room for `output_len` tokens."""
    vocab = flags.model_config.get_vocab_size()
    max_length = flags.model_config.max_model_len
    if file.is_corpus and context:
        found = _cut_corpus(file, flags, context)
    else:
        found = ((entry.where, _tokens(entry, flags)[:context]) for entry in file.entries)
    prompts, too_short = [], []
    for where, tokens in found:
        if outside := [token for token in tokens if not 0 <= token < vocab]:
            raise KVFillError(
                f"{where}: token {outside[0]} is outside the vocabulary, which is 0 to {vocab - 1}"
            )
        if len(tokens) + output_len > max_length:
            raise KVFillError(
                f"{where}: the prompt's {len(tokens)} tokens, and {output_len} to generate, are "
                f"over the model's length of {max_length}; --context cuts prompts"
            )
        if len(tokens) < 2:
            too_short.append(where)
            continue
        prompts.append(tokens)
        if len(prompts) == most:
            break
    if too_short:
        say(
            f"Left out {counted(len(too_short), 'prompt')} with no user turn or under two tokens, "
            f"first {too_short[0]}."
        )
    if not prompts:
        raise KVFillError(f"{file.path} holds no prompt of {context or 2} tokens")
    return prompts


def require_count(prompts: list[list[int]], count: int | None, file: PromptFile) -> None:
    if count and len(prompts) < count:
        raise KVFillError(f"--count is {count}, but {file.path} gives only {len(prompts)}")


def _tokens(entry: Entry, flags: EngineFlags, special: bool = True) -> list[int]:
    if entry.token_ids is not None:
        return entry.token_ids
    try:
        if entry.messages is None:
            return list(flags.tokenizer.encode(entry.text, add_special_tokens=special))
        rendered = flags.tokenizer.apply_chat_template(
            entry.messages,
            **{"add_generation_prompt": True, **flags.chat_options, "tokenize": False},
        )
        return list(flags.tokenizer.encode(rendered, add_special_tokens=False))
    except Exception as error:
        raise KVFillError(f"{entry.where}: cannot tokenize it: {error}") from error


def _cut_corpus(
    file: PromptFile, flags: EngineFlags, context: int
) -> Iterator[tuple[str, list[int]]]:
    """Consecutive prompts of exactly `context` tokens, each opened as the model expects."""
    opening = _tokens(Entry(str(file.path), text=""), flags)[:1]
    stream = itertools.chain.from_iterable(
        _tokens(Entry(entry.where, text=piece), flags, special=False)
        for entry in file.entries
        for piece in _pieces(f"{entry.text}\n")
    )
    while (
        len(tokens := opening + list(itertools.islice(stream, context - len(opening)))) == context
    ):
        yield str(file.path), tokens


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = text.rfind("\n", start, start + PIECE) + 1 or start + PIECE
        yield text[start:stop]
        start = stop
