"""Which engine this environment holds."""

import shutil
from importlib.metadata import version

import torch

from kvfill.core.vllm.requirement import NEWEST

RELEASE, _, BUILD = version("vllm").partition("+")
NUMBERS = tuple(map(int, RELEASE.split(".")[:2]))
LATEST, IS_NEWEST = NUMBERS >= (0, 35), tuple(map(int, NEWEST.split("."))) <= NUMBERS
HAS_GPU = bool(shutil.which("nvidia-smi"))  # Asking torch could start CUDA, which spoils a fork.
# Without a GPU, the official wheel runs models only under `tests/support/interpreted`.
INTERPRETED = BUILD != "cpu" and not torch.cuda.is_available()
