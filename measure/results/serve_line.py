"""A command line as a result keeps it, with no secret in it, and as a shell takes it."""

import re
import shlex
from collections.abc import Sequence

SECRET = re.compile(r"<secret:([A-Z_][A-Z0-9_]*)>")


def secret(name: str) -> str:
    """What stands in a result for the value of this environment variable."""
    return f"<secret:{re.sub('[^A-Z0-9]', '_', name.upper()).lstrip('0123456789')}>"


def serve_line(words: Sequence[str]) -> str:
    return " ".join(["vllm serve", *map(_shell_word, words)])


def _shell_word(word: str) -> str:
    # With `:?` the shell stops if the variable is not set. An empty key would admit everyone.
    parts = [
        f'"${{{part}:?}}"' if index % 2 else _quoted(part)
        for index, part in enumerate(SECRET.split(word))
        if part
    ]
    return "".join(parts) or "''"


def _quoted(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    data = text.encode(errors="backslashreplace")
    spelled = (chr(b) if 32 <= b < 127 and chr(b) not in "\\'" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelled)}'"
