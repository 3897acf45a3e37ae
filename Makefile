PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The scorecard comes last, since it reads the runs of all the others.
SCORECARD := notebooks/scorecard.ipynb
NOTEBOOKS := $(filter-out $(SCORECARD),$(wildcard notebooks/*.ipynb)) $(SCORECARD)

# Options for every notebook, as in: make figures PROFILE=quick ARGS="-p retrain True"
PROFILE ?= cpu
ARGS ?=
# At the paper's scale, the benchmark needs an idle GPU of its own: see make benchmark.
FIGURES := $(filter-out $(if $(filter paper,$(PROFILE)),notebooks/speed.ipynb),$(NOTEBOOKS))
# Processes for make test, each with one thread and about 3 GB.
WORKERS ?= 2

.PHONY: figures test test-full test-oldest test-gpu test-slurm setup lab notebooks study benchmark

figures: $(READY)
	mkdir -p figures/executed/$(PROFILE)
	set -e; for notebook in $(FIGURES); do \
		$(BIN)/papermill $$notebook figures/executed/$(PROFILE)/$$(basename $$notebook) \
			--log-output --no-progress-bar -p profile $(PROFILE) $(ARGS); \
	done

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --nbval -n $(WORKERS) --dist loadgroup $(ARGS)

# The same, and also every notebook's quick profile under papermill, on the pretrained models.
test-full: ARGS += -m "not slow and not slurm"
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
	$(GPU_PYTHON) -m pytest -m gpu tests/test_gpu_path.py $(ARGS)
	$(GPU_PYTHON) benchmarks/random_model.py

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slurm tests/test_slurm.py

setup: $(READY)

lab: $(READY)
	$(BIN)/coregate lab $(ARGS)

# Refreshes what is tracked: the notebooks' stored outputs, figures/published and the README's findings.
notebooks: $(READY)
	$(BIN)/python tools/publish.py --workers $(WORKERS) $(ARGS)

# Trains the runs of docs/study.md that are not recorded yet, and then the measurements on them.
study: $(READY)
	$(BIN)/python -m coregate.experiments --workers $(WORKERS) $(ARGS)
ifeq ($(ARGS),)
	set -e; for job in "table4_similarity 12" "figure3_few_shot 12" "appendix_a_objective 1"; do \
		set -- $$job; \
		$(BIN)/papermill notebooks/$$1.ipynb out.ipynb --log-output --no-progress-bar \
			-p tasks sst2 -p seeds $$2 -p executor local -p workers $(WORKERS); \
	done
endif

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# torch goes first, so that nothing else chooses its build.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test]"
	touch $@
