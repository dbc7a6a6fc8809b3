"""Every private name of vLLM that measuring touches, so that a new release is checked here."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine

# The method of an MoE layer in which every kernel is handed the router's logits.
APPLY_EXPERTS = "_apply_quant_method"


def engine_core_of(engine: LLMEngine) -> EngineCore:
    """Its client holds it only with VLLM_ENABLE_V1_MULTIPROCESSING off."""
    return engine.engine_core.engine_core


def flags_of(parser: FlexibleArgumentParser) -> set[str]:
    return set(parser._option_string_actions)
