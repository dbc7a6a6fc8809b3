PYTHON ?= python3
ENGINE := .envs/engine
# The end of the supported range that the engine is not: its scheduler and allocator are tested too.
VLLM ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),0.32.0,0.35.0)
SCHEDULER := .envs/vllm-$(VLLM)
# Both environments build kvfill's metadata in this folder, so they take turns.
INSTALL := PYTHONWARNINGS=ignore flock .envs/install.lock
# An engine's threads wait for each other by spinning, so what runs beside it must give way.
YIELD := nice -n 19

# The environments are installed without bytecode, and cache what they come to use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-engine test-unit test-scheduler

demo: $(ENGINE)/has-kvfill
	$(ENGINE)/bin/kvfill bench HuggingFaceTB/SmolLM2-135M-Instruct \
		--context 512,2k --batch 1,4 --output-len 16 --repeats 2 \
		--dtype float32 --enforce-eager --kv-cache-memory-bytes 1G

test:
	$(MAKE) --jobs 2 --output-sync=target test-engine test-scheduler lint test-unit

test-engine: $(ENGINE)/has-tools
	$(ENGINE)/bin/pytest -q tests/engine

test-unit: $(ENGINE)/has-tools
	$(YIELD) $(ENGINE)/bin/pytest -q --ignore tests/engine tests examples

test-scheduler: $(SCHEDULER)/has-kvfill
	VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= $(YIELD) $(SCHEDULER)/bin/pytest -q \
		--ignore tests/engine --ignore tests/core/writer --ignore tests/core/recording

# mypy reads the folders as they are laid out once installed.
lint: $(ENGINE)/has-tools
	$(ENGINE)/bin/ruff check .
	$(ENGINE)/bin/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r package build/typed/kvfill && cp -r $(wildcard cli core measure plugins strategies) build/typed/kvfill
	cd build/typed && $(YIELD) $(CURDIR)/$(ENGINE)/bin/mypy \
		--config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		kvfill $(CURDIR)/scripts $(CURDIR)/examples/*/*.py

$(ENGINE)/has-vllm: scripts/make_env.py
	$(PYTHON) scripts/make_env.py engine $(ENGINE)
	touch $@

$(ENGINE)/has-kvfill: $(ENGINE)/has-vllm pyproject.toml
	$(INSTALL) $(ENGINE)/bin/pip install --quiet --editable .
	touch $@

$(ENGINE)/has-tools: $(ENGINE)/has-vllm pyproject.toml
	$(INSTALL) $(ENGINE)/bin/pip install --quiet --editable ".[dev]" --editable examples/outliers
	touch $@

$(SCHEDULER)/has-vllm: scripts/make_env.py
	$(PYTHON) scripts/make_env.py scheduler $(SCHEDULER) $(VLLM)
	touch $@

$(SCHEDULER)/has-kvfill: $(SCHEDULER)/has-vllm pyproject.toml
	$(INSTALL) $(SCHEDULER)/bin/pip install --quiet --editable ".[test]"
	touch $@
