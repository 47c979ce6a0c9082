# Defines add_kernel_library(). The kernels are built once per instruction set, each as a library of
# its own that the module loads only if the CPU runs it. Linked together, they would share inline
# functions, and one compiled for AVX-512 could end up serving the portable path.
find_package(Threads REQUIRED)

set(flags_portable -DJAXOPS_VECTOR_BYTES=16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Here it serves only CPUs from before AVX2, and -O2 would take twice as long to compile.
  list(APPEND flags_portable -O1)
endif()
set(flags_avx2 -DJAXOPS_VECTOR_BYTES=32 -mavx2 -mfma -mf16c)
set(flags_avx512 -DJAXOPS_VECTOR_BYTES=64 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
# AVX-512's vector width and tile shapes on AVX2 instructions, for tests on any AVX2 machine.
set(flags_avx512_emulated -DJAXOPS_VECTOR_BYTES=64 -mavx2 -mfma -mf16c -O1)
# GCC's early scheduling hoists loads until a tile of sums no longer fits the registers.
set(flags_neon -DJAXOPS_VECTOR_BYTES=16 $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)

add_library(jaxops_kernel_options INTERFACE)
target_link_libraries(jaxops_kernel_options INTERFACE jaxops_common Threads::Threads
                      $<TARGET_NAME_IF_EXISTS:jaxops_onednn>)
target_compile_options(jaxops_kernel_options INTERFACE
  -ffp-contract=fast -fno-math-errno -Wno-psabi)
if(JAXOPS_SANITIZE)
  target_compile_options(jaxops_kernel_options INTERFACE -O1)
endif()

set(cpu "${JAXOPS_ROOT}/ffi/cpu")
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS "${cpu}/*.cc")
list(FILTER vector_sources EXCLUDE REGEX "/ffi/cpu/module/")
if(NOT TARGET jaxops_onednn)
  list(FILTER vector_sources EXCLUDE REGEX "/ffi/cpu/onednn/")
endif()

# These use no vectors, so they are compiled once. One that includes simd.h fails to compile.
set(plain "/ffi/cpu/(runtime/.*|batch/.*|onednn/primitive|ops/(attention/intervals|fused_loop/schedule|norm/chunks|real_rows|var_im2col))\\.cc$")
set(plain_sources ${vector_sources})
list(FILTER plain_sources INCLUDE REGEX "${plain}")
list(FILTER vector_sources EXCLUDE REGEX "${plain}")
add_library(jaxops_cpu_plain OBJECT ${plain_sources})
target_compile_options(jaxops_cpu_plain PRIVATE -O2)
target_link_libraries(jaxops_cpu_plain PRIVATE jaxops_kernel_options)

# An exp is one long chain of dependent steps. GCC overlaps several only if asked to reorder them.
set_source_files_properties(
  "${cpu}/gemm/post_ops.cc" "${cpu}/ops/fused_loop/steps.cc" "${cpu}/ops/attention/forward.cc"
  "${cpu}/ops/attention/backward.cc"
  PROPERTIES COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

function(add_kernel_library isa)
  set(library jaxops_cpu_${isa})
  add_library(${library} MODULE ${vector_sources})
  set_target_properties(${library} PROPERTIES SUFFIX ".so")
  target_compile_options(${library} PRIVATE -O2 ${flags_${isa}})
  target_link_libraries(${library} PRIVATE jaxops_kernel_options jaxops_cpu_plain)
  # Reading these is otherwise a third of the build.
  target_precompile_headers(${library} PRIVATE
    <algorithm> <array> <atomic> <cmath> <deque> <memory> <numeric> <optional>
    "${cpu}/runtime/partial_sums.h" "${cpu}/vector/fast_activations.h"
    "${cpu}/gemm/gemm.h" "${cpu}/ops/conv/subconv.h")
endfunction()
