"""Which engine this environment holds."""

from importlib.metadata import version

import torch

RELEASE, _, BUILD = version("vllm").partition("+")
LATEST = tuple(map(int, RELEASE.split(".")[:2])) >= (0, 35)
# Without a GPU, the official wheel runs models only under `tests/support/interpreted`.
INTERPRETED = BUILD != "cpu" and not torch.cuda.is_available()
