"""A `vllm serve`, measured over HTTP. Only `launch` and `connector` need vLLM."""
