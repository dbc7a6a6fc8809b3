"""A platform plugin under which vLLM's GPU model runner works on an x86 CPU."""


def platform_class() -> str:
    return "vllm_interpreted.platform.InterpretedPlatform"
