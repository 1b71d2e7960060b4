PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
PLUGINS := $(wildcard plugins/*)
BIN := $(abspath $(VENV))/bin
TRAINERS := $(abspath $(VENV))/trainers
INSTALL_INTO := $(BIN)/uv pip install --python $(BIN)/python --exact --compile-bytecode --target

.PHONY: test trainers torchtitan libraries architectures matrix soak lint demo bench gpu-check

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

trainers: $(VENV)/.trainers
	PYTHONPATH=$(TRAINERS)/usual $(BIN)/python -m pytest $(or $(ARGS),tests/trainers)

torchtitan: $(VENV)/.torchtitan
	PYTHONPATH=$(TRAINERS)/torchtitan:$(TRAINERS)/torch:$(TRAINERS)/usual \
		$(BIN)/python -m pytest $(or $(ARGS),tests/trainers -k torchtitan)

libraries: $(VENV)/.libraries
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(or $(ARGS),tests/libraries)

architectures: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) $(or $(ARGS),tests/architectures)

matrix: $(VENV)/.dev
	PATH="$$PATH:$(BIN)" JOBS=$(JOBS) .ci/versions oldest middle newest
	$(BIN)/python -m pytest -m matrix tests/matrix

soak: $(VENV)/.dev
	SOAK=1 $(BIN)/python -m pytest -s -m "not matrix" --timeout 3600 $(or $(ARGS),tests/soak tests/simulation)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core backends $(addsuffix /src,$(PLUGINS))
	$(BIN)/lint-imports

demo: $(VENV)/.base
	$(BIN)/python docs/examples/demo.py

bench: $(VENV)/.bench
	cd tests && PYTHONPATH=$(TRAINERS)/usual:$(TRAINERS)/zipnn $(BIN)/python -m benchmarks $(ARGS)

# The user's own Python is preferred, because its torch is the one that fits their GPUs.
gpu-check:
	python=$$($(PYTHON) -c "import shardkeep, sys; print(sys.executable)" 2>/dev/null) \
		|| { $(MAKE) $(VENV)/.base && python=$(BIN)/python; } && cd tests && "$$python" -m gpu_check.run

$(VENV)/.base: pyproject.toml requirements-torch.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements-torch.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base $(wildcard requirements-*.txt plugins/*/pyproject.toml)
	$(BIN)/pip install -r requirements-torch.txt -r requirements-dev.txt -e '.[s3,gcs,azure,hf]'
	$(BIN)/pip install --no-deps $(addprefix -e ,$(PLUGINS))
	touch $@

$(VENV)/.libraries: $(VENV)/.dev
	$(BIN)/pip install -r requirements-torch.txt -r requirements-dev.txt -r requirements-libraries.txt
	$(BIN)/pip install --no-deps --no-build-isolation --upgrade --target $(VENV)/oracles -r requirements-oracles.txt
	touch $@

$(VENV)/.trainers: $(VENV)/.dev requirements-trainers.txt
	$(INSTALL_INTO) $(TRAINERS)/usual --no-deps -r requirements-trainers.txt
	touch $@

$(VENV)/.bench: $(VENV)/.trainers
	$(INSTALL_INTO) $(TRAINERS)/zipnn --no-deps zipnn==0.5.4
	touch $@

# torchtitan 0.4 needs torch 2.15, whose build on PyPI takes 5 GB.
$(VENV)/.torchtitan: $(VENV)/.trainers requirements-torchtitan.txt
	$(INSTALL_INTO) $(TRAINERS)/torch torch==2.15.0
	$(INSTALL_INTO) $(TRAINERS)/torchtitan --no-deps -r requirements-torchtitan.txt
	touch $@
