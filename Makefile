# Every target sets up .venv first, if it is missing or older than the requirements.
PYTHON ?= python3
DEMO ?= runs/demo
BIN := .venv/bin
READY := .venv/.ready
INSTALLER ?= $(BIN)/python -m pip install --no-compile
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Compiling every installed file takes minutes, so Python is left to compile and keep those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test notebooks lint export outputs quality bench gpu soak slurm docs installs constraints

demo: $(READY)
	$(BIN)/trainlab train segmentation --out $(DEMO) --overwrite $(DEMO_FLAGS)
	$(BIN)/trainlab sample $(DEMO) --out $(DEMO)/samples --limit 8
	@echo "The pictures are in $(DEMO)/samples (start with overview.png); those from training are in $(DEMO)/media."

lab: $(READY)
	$(BIN)/jupyter lab nbs/experiments

test: $(READY) .venv/ipykernel6
	$(MAKE) --no-print-directory -j2 lint notebooks
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The live view must also work on the kernel that Colab has, which lies beside the environment and not in it.
.venv/ipykernel6: | $(READY)
	$(INSTALLER) --quiet --no-deps --target $@ ipykernel==6.17.1 nest-asyncio==1.6.0

notebooks: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^[_.]|^experiments$$'

lint: $(READY)
	$(BIN)/python scripts/check_export.py
	$(BIN)/python scripts/outputs.py check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

export: $(READY)
	$(BIN)/ruff format -q
	$(BIN)/python scripts/outputs.py clear
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	cd template && ../$(BIN)/nbdev-clean && ../$(BIN)/nbdev-export && rm my_project/_modidx.py
	@touch $(READY)  # nbdev writes pyproject.toml again, unchanged, which is no reason to reinstall

outputs: $(READY)
	$(BIN)/python scripts/outputs.py refresh $(NOTEBOOKS)
	$(BIN)/nbdev-clean

bench: $(READY) .venv/peers
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/speed

# Lightning is for the benchmark alone, so it lies beside the environment and not in it.
.venv/peers: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ lightning lightning-utilities torchmetrics

gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

soak: $(READY)
	$(BIN)/python benchmarks/soak.py

# As root, with Debian's slurmctld, slurmd, slurm-client and munge.
slurm: $(READY)
	$(BIN)/pytest -m slurm

docs: $(READY)
	command -v quarto >/dev/null || $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[docs]"
	$(BIN)/python scripts/build_docs.py

installs: $(READY)
	$(BIN)/python scripts/check_installs.py

quality: $(READY)
	$(BIN)/python benchmarks/tutorials.py; tutorials=$$?; $(BIN)/python benchmarks/quality.py && exit $$tutorials

# Run `make test` afterwards, which installs the new versions.
constraints:
	@sh scripts/make_venv.sh "$(PYTHON)"
	$(BIN)/python scripts/write_constraints.py

$(READY): settings.ini setup.py pyproject.toml constraints.txt
	@sh scripts/make_venv.sh "$(PYTHON)"
	@echo "Installing trainlab and its tools into .venv. The first time, this takes a few minutes."
	$(INSTALLER) --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@
