"""The commands that the manual shows."""

import re


def shell_of(text):
    """Its `sh` blocks, and what follows the prompt in its `console` blocks."""
    lines = []
    for kind, block in re.findall(r"```(sh|console)\n(.*?)```", text.replace("\\\n", " "), re.S):
        lines += [block] if kind == "sh" else re.findall(r"^\$ (.*)", block, re.M)
    return "\n".join(lines)
