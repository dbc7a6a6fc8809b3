"""Each measurement from its config to its result, on an engine in this process.

An engine changes its process for good, so only a process that is there for one job runs these.
They check what is quick to check first, and import torch and vLLM only after that.
"""
