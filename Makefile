BIN := $(CURDIR)/.venv/bin
CONFIGURE := $(BIN)/cmake -G Ninja -S . -DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)
TARGET ?= all

native:
	mkdir -p build; flock build/lock sh -c 'test -f build/native/build.ninja || $(CONFIGURE) -DCMAKE_CUDA_ARCHITECTURES=90 -B build/native; $(BIN)/cmake --build build/native -j2 --target $(TARGET)'
