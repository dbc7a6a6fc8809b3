"""A command line as flags and their words. It needs no vLLM."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvfill.errors import KVFillError


class Option(NamedTuple):
    """A flag as vLLM spells it, and its words as they were given."""

    name: str
    words: list[str]

    @property
    def spelling(self) -> str:
        """With any key of its JSON, as in `-cc.mode`."""
        return self.words[0].partition("=")[0]

    @property
    def key(self) -> str:
        return self.spelling.partition(".")[2]

    @property
    def values(self) -> list[str]:
        return [*self.words[0].split("=", 1)[1:], *self.words[1:]]


def split_options(words: Sequence[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if flag := re.match(r"--?[A-Za-z][\w-]*(?=[.=]|$)", word):
            options.append(Option(flag[0].replace("_", "-"), [word]))
        elif options:
            options[-1].words.append(word)
        else:
            raise KVFillError(f"engine flags: {word!r} follows no flag")
    return options


def value_of(option: Option) -> str:
    values = option.values
    if len(values) != 1:
        raise KVFillError(f"engine flags: {option.name} takes one value")
    return values[0]


def words_of(options: Sequence[Option]) -> list[str]:
    return [word for option in options for word in option.words]
