# The NEON kernels under emulation, which shows their results and not their speed. It needs CMake,
# and Debian's crossbuild-essential-arm64 and qemu-user.
ARM_BUILD := $(abspath build/arm)
# The first CPU has only what every 64-bit Arm has, and the second has BFDOT too.
ARM_RUN := qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu
ARM_RUN_BFLOAT16 := $(subst neoverse-n1,max,$(ARM_RUN))
ARM_KERNELS := $(ARM_BUILD)/libjaxops_cpu_neon.so
ARM_CLIENT := $(ARM_BUILD)/host/libjaxops_cpu_neon_emulated.so
ARM_FUZZ_CASES ?= 600
ARM_TESTS ?= tests/differential tests/core/test_special_values.py tests/core/test_random_shapes.py \
  tests/freezing/test_layers.py tests/whole_model/test_loop_kernel.py \
  tests/whole_model/test_product_kernel.py tests/layers/test_attention.py \
  tests/whole_model/test_score_loop_kernel.py
ARM_BFLOAT16_TESTS ?= tests/whole_model/test_product_kernel.py tests/layers/test_attention.py \
  tests/whole_model/test_score_loop_kernel.py -k "bfloat16 or pairs"
ARM_PYTEST = JAXOPS_CPU_LIBRARIES=$(dir $(ARM_CLIENT)) JAXOPS_ARM_KERNELS=$(ARM_KERNELS) \
  JAXOPS_EMULATED_SERVER="$(1) $(ARM_BUILD)/server $(ARM_KERNELS)" $(RUN) $(PYTEST)

.PHONY: test-arm test-arm-short arm-kernels check-apple-types

test-arm-short: ARM_FUZZ_CASES = 40
test-arm-short: ARM_TESTS = tests/differential -k "not long"
test-arm-short: ARM_BFLOAT16_TESTS = tests/whole_model/test_product_kernel.py -k "casts or pairs"

test-arm test-arm-short: ISAS = test
test-arm test-arm-short: build $(VENV)/.test arm-kernels $(ARM_CLIENT)
	$(ARM_RUN) $(ARM_BUILD)/conv_fuzz 0 $(ARM_FUZZ_CASES) $(ARM_KERNELS)
	$(call ARM_PYTEST,$(ARM_RUN)) tests/arm $(ARM_TESTS)
	JAXOPS_TEST_PAIRS=1 $(call ARM_PYTEST,$(ARM_RUN_BFLOAT16)) $(ARM_BFLOAT16_TESTS)

arm-kernels:
	cmake -S tests/arm/emulation -B $(ARM_BUILD) --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build $(ARM_BUILD) -j $(JOBS)

$(ARM_CLIENT): $(wildcard tests/arm/emulation/*) ffi/cpu/runtime/op.h ffi/common/call.h
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O1 -Wall -Wextra -Werror -fPIC -shared -fvisibility=hidden -I. -o $@ \
	  tests/arm/emulation/client.cc

# Apple's compiler is Clang, and its int64_t is `long long`, which Linux's `long` hides mistakes from.
APPLE_CXX := clang++ --target=aarch64-linux-gnu -std=c++17 -Wall -Wextra -Werror \
  -isystem tests/arm/apple_types -I. -DJAXOPS_VECTOR_BYTES=16
check-apple-types:
	mkdir -p build
	printf '#include "ffi/cpu/%s.h"\n' runtime/op runtime/scratch vector/simd > build/apple_types.h
	$(APPLE_CXX) -x c++-header -fpch-instantiate-templates build/apple_types.h -o build/apple_types.pch
	find ffi/cpu -name '*.cc' ! -name module.cc ! -name call_site.cc ! -path '*/onednn/*' | xargs -P $(JOBS) -n 4 \
	  $(APPLE_CXX) -fsyntax-only -include-pch build/apple_types.pch
