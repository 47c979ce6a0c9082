.PHONY: sanitize sanitize-threads sanitize-memory

sanitize: sanitize-threads sanitize-memory

# The team of threads, scratch and the cache under ThreadSanitizer. It needs addresses that are not
# randomised as widely as recent kernels do.
sanitize-threads:
	mkdir -p build
	$(CXX) -std=c++17 -O1 -g -Wall -Wextra -fsanitize=thread -I. -o build/threads_test \
	  tests/native/threads_test.cc ffi/cpu/module/team.cc ffi/cpu/runtime/scratch.cc
	setarch -R build/threads_test

# The kernels under AddressSanitizer and UBSan, in an environment that borrows the usual one's
# packages. The random cases are others than those of `make test`.
SANITIZED := $(VENV)-sanitize
# Python is not instrumented, so the runtime is preloaded, and Python's leaks are not ours to report.
# Recording where each of XLA's blocks was allocated is slow; raise the context size to see that.
ASAN_OPTIONS ?= detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=64
SANITIZED_TESTS ?= tests/core/test_random_shapes.py tests/robustness/test_conv_fuzz.py \
  tests/robustness/test_handlers.py tests/layers/test_pool.py tests/layers/test_batch_norm.py \
  tests/layers/test_ragged_layers.py tests/whole_model/test_loop_kernel.py tests/whole_model/test_product_kernel.py \
  tests/freezing/test_layers.py tests/layers/test_attention.py tests/whole_model/test_score_loop_kernel.py
sanitize-memory: $(VENV)/.build $(VENV)/.test
	$(RUN) -m venv --without-pip $(SANITIZED)
	echo $(call SITE_PACKAGES,$(VENV)) > $(call SITE_PACKAGES,$(SANITIZED))/borrowed.pth
	$(SANITIZED)/bin/python -m pip --quiet $(BUILD) --ignore-installed -C build-dir=build/$(SANITIZED) \
	  $(addprefix -C cmake.define.,JAXOPS_TESTING=$(TESTING) JAXOPS_CPU_ISAS=host JAXOPS_SANITIZE=ON)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=$(ASAN_OPTIONS) JAXOPS_TEST_SEED=1000 \
	  $(SANITIZED)/bin/python $(PYTEST) -k "not xla and not second_order" \
	  $(SANITIZED_TESTS)
