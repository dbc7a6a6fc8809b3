"""The slow imports, made once for every engine, and what keeps the engines from repeating them."""

import gc
import importlib.util
import multiprocessing

from numba.extending import is_jitted
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.engine import coordinator, utils
from vllm.v1.executor import multiproc_executor

from kvfill.measure.engines import warm_up
from tests.support.installed import HAS_GPU, LATEST

MODULES = [
    "kvfill.cli.main",
    "kvfill.core.vllm.connector",
    "kvfill.measure.engines.http.launch",
    "tests.support.driver",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
]
# With a GPU, these could start CUDA, which a fork does not survive.
if not HAS_GPU:
    MODULES += [
        "kvfill.core.writer.cpu_kernel",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.layers.quantization.online.base",
        "vllm.model_executor.models.llama",
        *["vllm.model_executor.models.transformers"] * LATEST,  # which runs its Llama
    ]
    # vLLM would import itself anew to look at each architecture, and again in each process.
    registry._run_in_subprocess = lambda function: function()
    for starter in (multiproc_executor, coordinator, utils):
        starter.get_mp_context = lambda: multiprocessing.get_context("fork")
for module in MODULES:
    importlib.import_module(module)

# The CPU build would search every module for its kernels as each worker starts.
if not HAS_GPU:
    current_platform.register_triton_kernel_overrides()
    current_platform.register_triton_kernel_overrides = lambda: None

# Tests count steps and bytes, which are then the same on a GPU as on a CPU.
if HAS_GPU:
    warm_up.WARM_UP_SECONDS = warm_up.TIMED_SECONDS = 0

# Each engine would compile the n-gram drafter for longer than it then drafts.
if importlib.util.find_spec(NGRAM_DRAFTER := "vllm.v1.spec_decode.ngram_proposer"):
    drafter = vars(importlib.import_module(NGRAM_DRAFTER))
    drafter |= {name: each.py_func for name, each in drafter.items() if is_jitted(each)}

# An engine collects garbage seven times, and would walk all of these modules each time.
gc.freeze()
gc.unfreeze = lambda: None
