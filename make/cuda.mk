# The CUDA backend's checks; see docs/cuda.md. Neither installs it into the virtual environment.
CUDA_BUILD := build/cuda
# With the CPU standing in for a GPU. The sharding tests start processes of their own, on the CPU.
CUDA_TESTS ?= tests/cuda tests/dropin tests/core/test_lowering.py tests/transforms/test_explain.py \
  $(addprefix tests/layers/test_,$(addsuffix .py,norms pool ragged_layers ragged_ranks resize)) \
  -k "not (four_devices or xla- or second_order)"

.PHONY: test-cuda gpu-check

# Needs nvcc and CMake, and no GPU.
test-cuda: build $(VENV)/.test $(VENV)/.cuda
	cmake -S . -B $(CUDA_BUILD) --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DJAXOPS_CUDA=ON \
	  -DJAXOPS_TESTING=ON -DJAXOPS_ONEDNN=OFF -DPython_EXECUTABLE=$(abspath $(RUN)) \
	  -Dnanobind_DIR=$$($(RUN) -m nanobind --cmake_dir)
	cmake --build $(CUDA_BUILD) -j $(JOBS) --target _cuda emulator faulty_emulator
	JAXOPS_CUDA_BUILD=$(abspath $(CUDA_BUILD)) JAX_PLATFORMS=cpu \
	  $(RUN) $(PYTEST) $(CUDA_TESTS)

# Needs a GPU, and no network: it uses the packages that $(PYTHON) has. ARGS=--help lists its options.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)
