PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: detect demo test test-all check docs

detect: $(VENV)/installed
	$(RUN) detect.py --weights yolo-fastest-1.1 --source docs/photo.jpg

demo: $(VENV)/installed
	$(RUN) demo.py

# In the order of their names. By their counts, the few slow tests of processes would come last and leave cores idle.
test: $(VENV)/installed-dev
	$(RUN) -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-all:
	MULTIYOLO_ALL_TESTS=1 $(MAKE) test

check: $(VENV)/installed-dev docs
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-logo

# The manual, as a site in site/. A broken link or a page that is missing from mkdocs.yml fails it.
docs: $(VENV)/installed-dev
	$(RUN) -m mkdocs build --strict

$(RUN):
	$(PYTHON) -m venv $(VENV)

# OpenCV's GUI build needs display libraries that servers lack. `trackers` asks for it too.
SETTLE_OPENCV = $(RUN) -c "import cv2" 2>/dev/null || { \
	$(RUN) -m pip uninstall -q -y opencv-python opencv-python-headless && \
	$(RUN) -m pip install -q "$$(sed -n 's/^opencv-python/opencv-python-headless/p' requirements.txt)"; }

$(VENV)/installed: requirements.txt | $(RUN)
	$(RUN) -m pip install -q -r requirements.txt
	$(SETTLE_OPENCV)
	touch $@

$(VENV)/installed-dev: requirements-dev.txt requirements-oracles.txt $(VENV)/installed
	$(RUN) -m pip install -q -r requirements-dev.txt
	$(RUN) -m pip install -q --no-deps -r requirements-oracles.txt
	$(SETTLE_OPENCV)
	touch $@
