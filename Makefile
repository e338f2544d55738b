# Every target does its own set-up, into .venv. It needs only Python 3.11 and make.

PYTHON ?= $(firstword $(shell command -v python3.11) python3)
CORPUS ?= out/corpus
TEXT ?= out/tinyshakespeare.txt
SCARCE ?= out/scarce-corpora
HANDBOOK ?= /usr/share/doc/debian-handbook/html
BIN := .venv/bin
PEERS := .venv-peers
OLD_TF := .venv-tf220
TF220_TESTS ?= tests/trainer tests/release
RECORD := out/comparisons.jsonl
PYTEST := -m pytest --numprocesses 2 --dist loadfile

# uv installs in a fraction of pip's time but reads none of pip's configuration. So it is told of
# pip's index and the system's certificates, and pip takes over wherever it still fails.
# Use: $(call install,VENV,ARGUMENTS)
define install
index=$$($(BIN)/pip config list | sed -n "s/^[^=]*\.index-url='\(.*\)'$$/\1/p" | head -n 1); \
$(BIN)/uv pip install --quiet --compile-bytecode --system-certs --python $(1) $${index:+--default-index "$$index"} $(2) \
|| $(BIN)/pip --python $(1)/bin/python install --quiet $(2)
endef

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.PHONY: help setup demo test test-slow test-tf220 parity lint format reference bench bench-limits evidence install-check

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-14s %s\n", $$1, $$2}'

setup: .venv/.installed ## Install tokenloom and its development tools into .venv

demo: setup ## Go from raw text to a small GPT-2 that writes, in one to three minutes
	$(BIN)/tokenloom run examples/quickstart.yaml

test: setup ## Run the tests, but for those of the next three targets
	$(BIN)/python $(PYTEST) --ignore=tests/parity -m "not slow"

test-slow: setup ## Run the tests that start processes or servers, or take long
	$(BIN)/python $(PYTEST) --ignore=tests/parity -m slow

test-tf220: $(OLD_TF)/.installed ## Run the trainer's tests on TensorFlow 2.20, which TPU VMs have
	$(OLD_TF)/bin/python $(PYTEST) $(TF220_TESTS)

parity: .venv/.parity ## Compare the model with transformers' PyTorch GPT-2
	$(BIN)/pytest tests/parity

lint: setup ## Check style, types, and who may import whom
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks examples docs
	$(BIN)/mypy docker/requirements.py docker/flex/launcher.py
	$(BIN)/lint-imports --no-cache

format: setup ## Format the code, and fix what ruff can
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

reference: setup ## Write docs/reference.md from the declared settings
	$(BIN)/python docs/make_reference.py

bench: .venv/.parity .venv/.bench $(PEERS)/.installed ## Measure speed beside the peers, and draw the chart (CORPUS=, HANDBOOK=)
	@mkdir -p $(dir $(RECORD)) && rm -f $(RECORD)
	$(BIN)/python benchmarks/prepare_speed.py $(CORPUS) --peers $(PEERS) --record $(RECORD)
	$(BIN)/python benchmarks/html_speed.py $(HANDBOOK) --peers $(PEERS)
	$(BIN)/python benchmarks/cleaning_speed.py $(CORPUS)
	$(BIN)/python benchmarks/language_quality.py $(HANDBOOK)
	$(BIN)/python benchmarks/augment_speed.py $(CORPUS) --peers $(PEERS)
	$(BIN)/python benchmarks/ngram_speed.py $(CORPUS)
	$(BIN)/python benchmarks/reader_speed.py $(CORPUS)
	$(BIN)/python benchmarks/train_speed.py --record $(RECORD)
	$(BIN)/python benchmarks/generate_speed.py --record $(RECORD)
	$(BIN)/python benchmarks/chart.py $(RECORD) docs/performance.png

bench-limits: setup ## Measure what has no peer: scale, streams, memory (CORPUS=, TEXT=Tiny Shakespeare)
	$(BIN)/python benchmarks/prepare_scale.py $(CORPUS)
	$(BIN)/python benchmarks/dataset_growth.py $(CORPUS)
	$(BIN)/python benchmarks/remove_speed.py $(CORPUS)
	$(BIN)/python benchmarks/stream_speed.py $(CORPUS)
	$(BIN)/python benchmarks/intake_speed.py $(CORPUS)
	$(BIN)/python benchmarks/stream_serial.py $(CORPUS)
	$(BIN)/python benchmarks/terabyte.py $(CORPUS)
	$(BIN)/python benchmarks/train_start.py $(CORPUS)
	$(BIN)/python benchmarks/train_learning.py $(TEXT)
	$(BIN)/python benchmarks/train_limits.py $(TEXT)
	$(BIN)/python benchmarks/train_repeats.py $(TEXT)
	$(BIN)/python benchmarks/retrain_replay.py $(TEXT)

evidence: .venv/.bench ## Measure what augmentation does for scarce text (SCARCE=three corpora)
	$(BIN)/python benchmarks/scarce_text.py $(SCARCE) --plot docs/scarce-data.png

install-check: setup ## Run the main job from a wheel and from a git install, outside the checkout
	@set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m venv --without-pip "$$scratch/venv"; \
	$(BIN)/python -m build --outdir "$$scratch/dist" . >"$$scratch/log" 2>&1 || { cat "$$scratch/log"; exit 1; }; \
	$(call install,"$$scratch/venv",--constraint constraints.txt "$$scratch"/dist/*.whl); \
	.ci/main-job "$$scratch/venv" "a wheel"; \
	$(BIN)/pip --python "$$scratch/venv/bin/python" uninstall --quiet --yes tokenloom; \
	$(BIN)/pip --python "$$scratch/venv/bin/python" install --quiet "git+file://$$PWD"; \
	.ci/main-job "$$scratch/venv" "a git install"

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tokenloom needs Python 3.11. Name one with: make PYTHON=PATH")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing into .venv (TensorFlow alone is a download of 600 MB)"
	@$(call install,.venv,--constraint constraints.txt --editable '.[dev]')
	@touch $@

.venv/.bench: .venv/.installed
	@$(call install,.venv,--constraint constraints.txt --editable '.[bench]')
	@touch $@

# PyTorch comes by pip, which takes a CPU build where its configuration offers one.
.venv/.parity: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	@$(call install,.venv,--constraint constraints.txt --editable '.[parity]')
	@touch $@

$(OLD_TF)/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/python -m venv --without-pip $(OLD_TF)
	grep -viE '^(tensorflow|tensorboard|h5py|protobuf)==' constraints.txt > $(OLD_TF)/constraints.txt
	@$(call install,$(OLD_TF),--constraint $(OLD_TF)/constraints.txt --editable '.[dev]' tensorflow==2.20.0)
	@touch $@

# The peers' pins conflict with ours, so they get an environment of their own.
$(PEERS)/.installed: benchmarks/peers/requirements.txt | $(BIN)/uv
	$(BIN)/python -m venv --without-pip $(PEERS)
	@$(call install,$(PEERS),--requirement $<)
	@touch $@
