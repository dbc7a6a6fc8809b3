"""Sets the environment before anything imports torch or vLLM."""

import os
import shutil
from importlib.util import find_spec

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The official wheel needs both to run its scheduler without a GPU. But once it is given a target
# device, it no longer looks for a platform plugin.
if not shutil.which("nvidia-smi") and not find_spec("vllm_interpreted"):
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
