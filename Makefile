PYTHON ?= python3
BIN := .venv/bin
# The versions that the figures in the manual were measured with.
TORCH ?= torch==2.14.1 torchvision==0.29.1
# The oldest that bpext runs on. It has builds for Python 3.10 to 3.13.
OLDEST_TORCH ?= torch==2.6.0 torchvision==0.21.0
DEVICE ?= cpu
# By file, since some start processes that all their tests share.
PYTEST := pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-simulated test-oldest random-models libraries compiled lint docs bench launches gpu-report
.PRECIOUS: .venv/installed-%

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of setup.cfg, so that a target installs only what it needs.
.venv/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[$*]"
	touch $@

demo: .venv/installed-examples
	$(BIN)/python docs_src/examples/digits_demo.py

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST) -m "not slow"

test-slow: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST) -m slow

# The CUDA tests without a GPU. It needs Linux, a C compiler and a CUDA 13 build of torch.
test-simulated: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python test/simulated_device.py -m pytest -q test/test_cuda.py \
		test/test_zoo_on_cuda.py test/test_compiled_on_cuda.py

.venv-oldest/installed: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet $(OLDEST_TORCH) -e ".[test]"
	touch $@

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m $(PYTEST)

COUNT ?= 10000
random-models: .venv/installed-test
	$(BIN)/python -m test.random_models $(COUNT)

LIBRARIES := $(BIN)/python -m benchmarks.libraries causal seq2seq masked timm
libraries: .venv/installed-test
	$(LIBRARIES)
	$(LIBRARIES) --loss-only
	$(LIBRARIES) --loss-only --frozen
	$(BIN)/python test/simulated_device.py -m benchmarks.launches --waits causal seq2seq masked timm

compiled: .venv/installed-test
	$(BIN)/python -m test.core.compiled.whole_zoo
	$(BIN)/python -m test.random_models 300 0 aot_eager

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bpext
	$(BIN)/lint-imports

docs: .venv/installed-docs
	$(BIN)/sphinx-build -q -W --keep-going -E docs_src docs_src/_build

# Kernel calls and Python calls at real widths. It needs what `test-simulated` needs.
launches: .venv/installed-bench
	$(BIN)/python test/simulated_device.py -m benchmarks.launches

gpu-report: .venv/installed-test .venv/installed-bench
	$(BIN)/python -m benchmarks.gpu_report

bench: .venv/installed-bench
	$(BIN)/python -m $(if $(filter cpu,$(DEVICE)),benchmarks,benchmarks.gpu --device $(DEVICE))
	-$(MAKE) launches
