PYTHON ?= python3
CALIBRANT_SHARED ?= ../shared
FAULTS = $(patsubst %,$(CALIBRANT_SHARED)/faults/test_%.py,graphs verdict torch data system targets evidence safety language litert serving)
RUNTIMES = litert micro vela circle openvino qnn tensorrt genai
export HF_HUB_DISABLE_TELEMETRY = 1
export ORT_DISABLE_TELEMETRY = 1
export CALIBRANT_CACHE = off

.PHONY: demo test gpu outside runtimes libraries lint benchmark

demo: .venv-demo/installed
	.venv-demo/bin/calibrant demo

test: lint
	.venv/bin/pytest -n 2 --dist worksteal

# It runs in the environment of $(PYTHON), which has a PyTorch for the GPU, the llm extra and pytest, so that nothing
# replaces that build.
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no CUDA GPU.')"
	PYTHONPATH=src $(PYTHON) -m pytest tests/gpu
	PYTHONPATH=src $(PYTHON) -m benchmarks gpu

# Checks that are kept outside the repository, in a folder that nothing is written to.
outside: .venv/installed
ifeq ($(wildcard $(CALIBRANT_SHARED)/faults),)
	@echo "Skipped the outside checks: there is no folder $(CALIBRANT_SHARED)/faults."
else
	PYTHONDONTWRITEBYTECODE=1 .venv/bin/pytest -n 2 -p no:cacheprovider $(FAULTS)
endif

# Fails where a vendor's runtime is missing, whose tests `test` would only skip.
runtimes: .venv/installed
	.venv/bin/pip install --quiet -e '.[litert,micro,vela,circle,openvino,qnn,tensorrt,genai]'

# The libraries that load an output folder, for tests/serving. optimum needs an older transformers, so it gets an
# environment of its own, which takes PyTorch from the main one.
libraries: .libraries/installed

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# ai-edge-quantizer pins an older LiteRT than it needs, so the extra lists its other requirements.
# Of piper-tts, only the phonemizer is used.
benchmark: .venv/installed
	.venv/bin/pip install --quiet -e '.[benchmark]'
	.venv/bin/pip install --quiet --no-deps ai-edge-quantizer litert-lm-builder tomli piper-tts pathvalidate
	.venv/bin/python -m benchmarks $(ARGS)

.libraries/installed: | .venv/installed
	$(PYTHON) -m venv .libraries
	realpath .venv/lib/python*/site-packages > "$$(echo .libraries/lib/python*/site-packages)/main.pth"
	.libraries/bin/pip install --quiet --no-warn-conflicts 'optimum-onnx[onnxruntime]' sentence-transformers
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix .libraries @huggingface/transformers@4
	touch $@

.venv-demo/installed: pyproject.toml hatch_build.py
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -e .
	touch $@

.venv/installed: pyproject.toml hatch_build.py
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -e '.[dev]'
	for extra in $(RUNTIMES); do \
	  .venv/bin/pip install --quiet -e ".[$$extra]" || echo "The tests that need the $$extra extra will be skipped."; \
	done
	touch $@
