CORPUS ?= synthetic
PROFILE ?= quick
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install reproduce lab export check test lint docs publish

install: .venv/installed

.venv/installed: settings.ini setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,lab,bench]'
	$(BIN)/icd-hier lookup "a first look-up builds the indexes" > /dev/null
	touch $@

reproduce: install
	$(BIN)/icd-hier reproduce --corpus "$(CORPUS)" --profile "$(PROFILE)" $(ARGS)

lab: install
	$(BIN)/jupyter lab nbs/index.ipynb --ServerApp.root_dir=.

# Rewrites icd_hier/ from the notebooks.
export: install
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# For every edit: the export, the readers, the default coder, the metrics and the stored formats.
QUICK := project reading inputs outputs evaluate stored runs learning llm_servers
check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile $(QUICK:%=tests/test_%.py) -k "not wheel"

# The test models are tiny, so two processes of one thread each beat one of two.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Needs quarto. Writes the notebooks as a site to _docs/.
docs: install
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs

publish: CORPUS = codiesp
publish: PROFILE = cpu
publish: install
	$(BIN)/python -c 'import sys; from icd_hier.app.publish import publish; print(publish(*sys.argv[1:]))' "$(CORPUS)" "$(PROFILE)"
