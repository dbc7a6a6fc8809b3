"""The commands that the manual shows."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
# A log with names of its own.
CALLS = "recv_ms,conv,in_tok,out_tok\n0,a,300,20\n900,b,500,30\n4000,a,380,25\n"


def shell_of(text):
    """Its `sh` blocks, and what follows the prompt in its `console` blocks."""
    lines = []
    for kind, block in re.findall(r"```(sh|console)\n(.*?)```", text.replace("\\\n", " "), re.S):
        lines += [block] if kind == "sh" else re.findall(r"^\$ (.*)", block, re.M)
    return "\n".join(lines)


def write_configs(folder):
    """The files of named flags that the manual gives to `--configs`."""
    for name, page in (("configs.yaml", "choosing.md"), ("pools.yaml", "sizing.md")):
        content = re.search(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.S)[1]
        (folder / name).write_text(content)
