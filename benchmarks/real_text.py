"""Writes eight long texts by people, as JSON Lines, from files that any environment here has."""

import inspect
import json
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import torch


def texts():
    """Half are prose of several kinds, and half code or settings. Each has over 4k tokens."""
    library, headers = Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent / "include"
    return [
        topics["specialnames"],
        (library / "argparse.py").read_text(),
        Path("/usr/share/common-licenses/GPL-3").read_text(),
        (headers / "c10/core/TensorOptions.h").read_text(),
        metadata.metadata("transformers").get_payload() + metadata.metadata("rich").get_payload(),
        (Path(matplotlib.get_data_path()) / "matplotlibrc").read_text(),
        "\n\n".join(filter(None, map(inspect.getdoc, vars(torch.optim).values()))),
        (library / "statistics.py").read_text(),
    ]


if __name__ == "__main__":
    sys.stdout.writelines(json.dumps({"prompt": text}) + "\n" for text in texts())
