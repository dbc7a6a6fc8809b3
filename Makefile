PYTHON ?= python3
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o GPU)

# Two engines. Without a GPU, the first is a CPU build and the second is interpreted.
ENGINE := .envs/engine
ENGINE_VLLM ?= 0.32.0
LATEST := .envs/latest
LATEST_VLLM ?= 0.36.0
DEMO := $(if $(GPU),$(LATEST),$(ENGINE))
# Even with a cache of fixed size, vLLM refuses to start unless this share of a GPU is free.
DEMO_SHARE := $(if $(GPU),--gpu-memory-utilization 0.1)
# Any other version: its scheduler and allocator can be tested without its kernels.
VLLM ?= 0.35.0
SCHEDULER := .envs/vllm-$(VLLM)

# Every environment builds kvfill's metadata in this folder, so they take turns.
INSTALL := PYTHONWARNINGS=ignore flock .envs/install.lock
# An engine's threads wait for each other by spinning, so what runs beside it must give way.
YIELD := nice -n 19
# vLLM turns FlashInfer off unless the environment's `ninja` is on the path.
activated = PATH="$(CURDIR)/$(1)/bin:$$PATH"
# The writer, the recording format, the log reader, the client and the statistics do not use vLLM,
# so one environment is enough for them.
ONLY_OURS := siz simulation log diff gate search starts true_figures url keeper isolation sweep inspect
USES_VLLM := --ignore tests/engine --ignore tests/core/writer --ignore tests/core/recording \
	$(foreach name,$(ONLY_OURS),--ignore-glob 'tests/*/test_$(name)*')

# The environments are installed without bytecode, and cache what they come to use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo engine-latest gpu-check lint test test-engines test-engine test-engine-latest test-slow \
	test-unit test-unit-latest test-scheduler test-newest

demo: $(DEMO)/has-kvfill
	$(DEMO)/bin/kvfill bench HuggingFaceTB/SmolLM2-135M-Instruct \
		--context 512,2k --batch 1,4 --repeats 8 \
		--dtype float32 --enforce-eager --kv-cache-memory-bytes 1G $(DEMO_SHARE)

engine-latest: $(LATEST)/has-kvfill

test:
	$(MAKE) --jobs 2 $(ENGINE)/has-tools $(LATEST)/has-kvfill
	$(MAKE) --jobs 2 --output-sync=target test-engines lint test-unit test-unit-latest

# One engine at a time.
test-engines:
	$(MAKE) test-engine
	$(MAKE) test-engine-latest

test-engine: $(ENGINE)/has-tools
	$(call activated,$(ENGINE)) pytest -q tests/engine -m "not very_slow"

test-engine-latest: $(LATEST)/has-kvfill
	$(call activated,$(LATEST)) pytest -q tests/engine -m "not slow"

test-slow: $(ENGINE)/has-tools $(LATEST)/has-kvfill
	$(call activated,$(ENGINE)) pytest -q tests/engine -m very_slow
	$(call activated,$(LATEST)) pytest -q tests/engine -m slow

test-unit: $(ENGINE)/has-tools
	$(YIELD) $(ENGINE)/bin/pytest -q --ignore tests/engine tests examples

test-unit-latest: $(LATEST)/has-kvfill
	$(YIELD) $(LATEST)/bin/pytest -q $(USES_VLLM)

test-scheduler: $(SCHEDULER)/has-kvfill
	VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= $(SCHEDULER)/bin/pytest -q $(USES_VLLM)

# On whatever vLLM is newest today, so its environment is made anew each time.
test-newest:
	rm -f .envs/vllm-newest/has-vllm
	$(MAKE) test-scheduler VLLM=newest

# It builds no environment: $(PYTHON) needs only torch, Triton, numba and pytest. With kvfill and
# vLLM too, it checks more.
gpu-check:
	@$(PYTHON) -m benchmarks.gpu_check

# mypy reads the folders as they are laid out once installed.
lint: $(ENGINE)/has-tools
	$(ENGINE)/bin/ruff check .
	$(ENGINE)/bin/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r package build/typed/kvfill && cp -r $(wildcard cli core measure plugins strategies) build/typed/kvfill
	cp -r tests/support/interpreted/vllm_interpreted build/typed
	cd build/typed && $(YIELD) $(CURDIR)/$(ENGINE)/bin/mypy \
		--config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		kvfill vllm_interpreted $(CURDIR)/scripts $(CURDIR)/examples/*/*.py

$(ENGINE)/has-vllm-$(ENGINE_VLLM): scripts/make_env.py
	$(PYTHON) scripts/make_env.py $(if $(GPU),gpu,cpu) $(ENGINE_VLLM) $(ENGINE)
	touch $@

$(ENGINE)/has-kvfill: $(ENGINE)/has-vllm-$(ENGINE_VLLM) pyproject.toml
	$(INSTALL) $(ENGINE)/bin/pip install --quiet --editable .
	touch $@

$(ENGINE)/has-tools: $(ENGINE)/has-vllm-$(ENGINE_VLLM) pyproject.toml
	$(INSTALL) $(ENGINE)/bin/pip install --quiet --editable ".[dev]" --editable examples/outliers
	touch $@

$(LATEST)/has-vllm-$(LATEST_VLLM): scripts/make_env.py tests/support/interpreted/pyproject.toml
	$(PYTHON) scripts/make_env.py $(if $(GPU),gpu,interpreted) $(LATEST_VLLM) $(LATEST)
	touch $@

# `vllm bench serve` reads a prompt file with pandas.
$(LATEST)/has-kvfill: $(LATEST)/has-vllm-$(LATEST_VLLM) pyproject.toml
	$(INSTALL) $(LATEST)/bin/pip install --quiet --editable ".[test]" --editable examples/outliers pandas
	touch $@

$(SCHEDULER)/has-vllm: scripts/make_env.py
	$(PYTHON) scripts/make_env.py scheduler $(VLLM) $(SCHEDULER)
	touch $@

$(SCHEDULER)/has-kvfill: $(SCHEDULER)/has-vllm pyproject.toml
	$(INSTALL) $(SCHEDULER)/bin/pip install --quiet --editable ".[test]"
	touch $@
