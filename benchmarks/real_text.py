"""Writes eight long texts by people as JSON Lines: of mixed kinds, or all technical.

They are read from Python, torch and Debian's packages `fortunes` and `vim-runtime`.
"""

import argparse
import inspect
import json
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import torch

SHARE, LIBRARY = Path("/usr/share"), Path(sysconfig.get_path("stdlib"))


def texts(technical=False):
    """Each has over 4k tokens."""
    both = [
        topics["specialnames"],
        (LIBRARY / "argparse.py").read_text(),
        (SHARE / "common-licenses/GPL-3").read_text(),
        (Path(torch.__file__).parent / "include/c10/core/TensorOptions.h").read_text(),
    ]
    if technical:
        return [
            *both,
            "".join(metadata.metadata(name).get_payload() for name in ("transformers", "rich")),
            (Path(matplotlib.get_data_path()) / "matplotlibrc").read_text(),
            "\n\n".join(filter(None, map(inspect.getdoc, vars(torch.optim).values()))),
            (LIBRARY / "statistics.py").read_text(),
        ]
    quotations = [SHARE / "games/fortunes" / name for name in ("literature", "science", "startrek")]
    spanish = max(SHARE.glob("vim/vim*/tutor/tutor*.es.utf-8"))
    return [
        *both,
        *(q.read_text().replace("\n%\n", "\n\n") for q in quotations),
        spanish.read_text(),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--technical", action="store_true")
    chosen = texts(parser.parse_args().technical)
    sys.stdout.writelines(json.dumps({"prompt": text}) + "\n" for text in chosen)
