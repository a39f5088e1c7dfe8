PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-extended test-slurm lint docs install

demo: $(VENV)/installed
	$(BIN)/python -m launcher run vqvae --dir runs/demo --force
	@echo "Originals and reconstructions: runs/demo/images/"

test: install
	$(BIN)/python -m pytest -n 2 -q

test-slow: install
	$(BIN)/python -m pytest -n 2 -q -m 'slow and not extended'

test-extended: install
	$(BIN)/python -m pytest -n 2 -q -m extended

test-slurm: install
	scripts/with_slurm.sh $(BIN)/python -m pytest -q -m slurm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p launcher
	$(BIN)/lint-imports

# The site's pages share one folder, so the links to and from the two at the top are adjusted.
docs: install
	rm -rf build/docs && mkdir -p build && cp -r docs build/docs
	sed 's|](docs/|](|g' README.md > build/docs/index.md
	sed 's|](docs/|](|g' CHANGELOG.md > build/docs/CHANGELOG.md
	sed -i 's|](../../CHANGELOG.md|](../CHANGELOG.md|g' build/docs/*/*.md
	$(BIN)/zensical build --strict --clean

install: $(VENV)/installed-dev

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,cloud,mlflow,onnx,search,slides,tflite,video,wandb]'
	touch $@
