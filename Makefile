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

.PHONY: figures test test-slurm setup lab notebooks benchmark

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
	OMP_NUM_THREADS=1 $(BIN)/pytest --nbval -n $(WORKERS) --dist loadgroup

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slurm tests/test_slurm.py

setup: $(READY)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

# Refreshes the stored outputs that nbval compares with.
notebooks: $(READY)
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False $(NOTEBOOKS)

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# torch goes first, so that nothing else chooses its build.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test,benchmark]"
	touch $@
