PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
NOTEBOOKS := $(filter-out scorecard,$(basename $(notdir $(wildcard notebooks/*.ipynb))))

# Options for every notebook, as in: make figures PROFILE=quick ARGS="-p retrain True"
PROFILE ?= cpu
ARGS ?=
# Processes at a time, each with one thread and about 3 GB.
WORKERS ?= 2
# Only our own records are read side by side. Training has the machine, or its GPU, to itself.
AT_ONCE := $(if $(filter-out cpu,$(PROFILE) $(ARGS)),1,$(WORKERS))
# At the paper's scale, the benchmark needs an idle GPU of its own: see make benchmark.
SKIPPED := $(if $(filter paper,$(PROFILE)),speed)
# The two that train start first, so that no worker is left alone with one at the end.
LONGEST := extending your_data
FIGURES := $(LONGEST) $(filter-out $(LONGEST) $(SKIPPED),$(NOTEBOOKS))

.PHONY: figures test test-full test-oldest test-gpu test-slurm setup lab notebooks study benchmark site

# A few notebooks at a time, and then the scorecard.
figures: $(READY)
	mkdir -p figures/executed/$(PROFILE)
	$(MAKE) --no-print-directory -j $(AT_ONCE) $(FIGURES:%=figure-%)
	$(MAKE) --no-print-directory figure-scorecard

figure-%:
	$(if $(filter-out 1,$(AT_ONCE)),OMP_NUM_THREADS=1) $(BIN)/papermill notebooks/$*.ipynb \
		figures/executed/$(PROFILE)/$*.ipynb --log-output --no-progress-bar -p profile $(PROFILE) $(ARGS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --nbval -n $(WORKERS) --dist loadgroup $(ARGS)

# The same, with every notebook's quick profile, the installs from a wheel and from git, and SLURM.
test-full: ARGS += -m "not slow and not gpu"
test-full: test

# The tests on the oldest versions that pyproject.toml admits, in an environment of their own.
OLDEST_PYTHON ?= python3.12
test-oldest: .venv-oldest/.installed
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" OMP_NUM_THREADS=1 \
		pytest tests -n $(WORKERS) --dist loadgroup $(ARGS)

.venv-oldest/.installed: pyproject.toml constraints-oldest.txt
	test -x .venv-oldest/bin/python || $(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -c constraints-oldest.txt -e ".[test]"
	touch $@

# Installs and downloads nothing: it takes .venv if that is ready, and else the Python that is there.
GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
test-gpu: export PYTHONPATH := $(CURDIR)/lib
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(GPU_PYTHON) -m pytest -m gpu $(shell grep -rl --include="*.py" mark.gpu tests) $(ARGS)
	$(GPU_PYTHON) benchmarks/random_model.py

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slurm tests/runs/test_slurm.py

setup: $(READY)

lab: $(READY)
	$(BIN)/coregate lab $(ARGS)

# Refreshes what is tracked: the notebooks' stored outputs, figures/published and the README's findings.
notebooks: $(READY)
	$(BIN)/python tools/publish.py --workers $(WORKERS) $(ARGS)

# Trains, on several workers, whichever of the notebooks' runs have no record.
STUDY := $(filter table% figure% appendix% igate% beyond%,$(NOTEBOOKS))
study: $(READY)
	mkdir -p figures/executed/$(PROFILE)
	$(MAKE) --no-print-directory $(STUDY:%=figure-%) \
		ARGS="-p executor local -p workers $(WORKERS) $(ARGS)"

# The manual and the notebooks' stored outputs as a static site. It executes nothing.
site: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[site]"
	$(BIN)/sphinx-build --fail-on-warning --quiet --conf-dir tools/site --doctree-dir build/doctrees . build/site
	echo '<meta http-equiv="refresh" content="0; url=README.html">' > build/site/index.html

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# torch goes first, so that nothing else chooses its build.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test]"
	touch $@
