PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE_SOURCES := CMakeLists.txt setup.py $(shell find csrc -type f)
CONFIGURE := $(BIN)/cmake -G Ninja -S . -DPython_EXECUTABLE=$(BIN)/python \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)
TARGET ?= all
CHECKED := dimkrum tests benchmarks docs examples experiments README.md pyproject.toml setup.py
copy_without_kernels = rm -rf $1 && mkdir -p $1 && tar c --exclude=_native $(CHECKED) | tar x -C $1

.PHONY: demo test lint bench sweep sanitize emulate gpu-check native

demo: .venv/package
	$(BIN)/dimkrum demo

test: .venv/package .venv/tools
	$(BIN)/pytest $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/package .venv/tools
	$(BIN)/pytest -q benchmarks/test_topk.py $(ARGS)

sweep: .venv/package .venv/tools
	$(BIN)/pytest -q benchmarks/test_sweep.py benchmarks/test_many_clients.py benchmarks/test_entrances.py $(ARGS)

# The kernels' tests against a copy of the package that is built with ASan and UBSan.
sanitize: .venv/tools
	$(call copy_without_kernels,build/sanitized)
	$(CONFIGURE) -B build/sanitize -DDIMKRUM_SANITIZE=ON -DDIMKRUM_OUTPUT=$(CURDIR)/build/sanitized/dimkrum/_native
	$(BIN)/cmake --build build/sanitize
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q --capture=sys -k "not triton and not cuda" -m "not slow" \
		tests/ops tests/test_streaming.py tests/simulation/test_training_fast.py

# The CUDA kernels' tests against a copy of the package in which tests/emulator runs those kernels on the CPU.
emulate: .venv/package .venv/tools
	$(call copy_without_kernels,build/emulated)
	tar c --exclude=cuda dimkrum/_native | tar x -C build/emulated
	$(CONFIGURE) -B build/emulate -DDIMKRUM_EMULATE=ON -DDIMKRUM_OUTPUT=$(CURDIR)/build/emulated/dimkrum/_native
	$(BIN)/cmake --build build/emulate
	cd build/emulated && CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q --require cuda -k cuda -m "not gpu" tests/ops $(ARGS)

# Everything that needs a GPU. It uses $(PYTHON) as it is, and downloads nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# A quick rebuild in place, for one GPU architecture, while working on a kernel.
native: .venv/tools
	test -f build/native/build.ninja || $(CONFIGURE) -DCMAKE_CUDA_ARCHITECTURES=90 -B build/native
	$(BIN)/cmake --build build/native --target $(TARGET)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml requirements-dev.txt $(NATIVE_SOURCES) | .venv/pyvenv.cfg
	$(PIP) --constraint requirements-dev.txt --editable .
	touch $@

# CUDA builds of torch bring their own Triton. byzfl, a rival, would pull in another torch.
.venv/tools: requirements-dev.txt | .venv/pyvenv.cfg
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps byzfl==0.0.11
	$(BIN)/python -c "import triton" 2>/dev/null || [ "$$(uname)" != Linux ] || $(PIP) triton==3.6.0
	touch $@
