PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard omnirt/kernels/cpu/*.[ch])

.PHONY: serve bench test test-all test-asan test-cuda test-diffusion test-npu test-oldest test-pipecat test-ray test-soak test-vllm lint

serve: .venv/.serve
	exec $(BIN)/omnirt serve $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(if $(VLLM),--vllm $(VLLM)) $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP)) \
		$(if $(CLIPS),--clips $(CLIPS)) $(ARGS)

test: .venv/.test
	$(BIN)/pytest $(ARGS)

# Two lanes at a time on a core each, the longest first: little in a test uses a second core well.
test-all: .venv/.test
	$(BIN)/python -m compileall -q omnirt
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --keep-going --output-sync \
		test test-diffusion test-cuda test-vllm test-npu test-soak test-ray $(ALSO) test-oldest test-pipecat

test-cuda test-npu: test-%: .venv/.test
	$(BIN)/pytest tests/platforms/$* $(ARGS)

test-asan test-oldest test-pipecat test-vllm: test-%: .venv/.test
	.ci/$* $(ARGS)

test-diffusion: .venv/.test
	$(BIN)/pytest tests/models/common/diffusion tests/models/diffusers_adapter tests/models/minimax_h3 tests/server/diffusion $(ARGS)

test-ray: .venv/.test
	$(BIN)/pytest tests/engine/workers/cluster $(ARGS)

test-soak: .venv/.test
	$(BIN)/python -m benchmarks.soak --seconds 60 --aborts 100

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[voice]'
	touch $@

.venv/.bench: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[voice,bench]'
	touch $@ .venv/.serve

.venv/.test: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[voice,diffusion,otel,ray,dev]'
	touch $@ .venv/.serve
