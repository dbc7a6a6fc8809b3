"""The engines that can be measured. Only this part of `measure` imports vLLM."""
