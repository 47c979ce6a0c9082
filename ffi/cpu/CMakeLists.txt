# Builds the CPU backend: a kernel library for each instruction set, and the Python module.
if(JAXOPS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  # In unrolled code, these would check every temporary of every inlined call, and the build would
  # take many times as long. AddressSanitizer still catches an access through a bad pointer.
  add_compile_options(-fno-sanitize-address-use-after-scope
                      -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr
                      $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_link_options(-fsanitize=address,undefined)
endif()

if(JAXOPS_ONEDNN)
  include("${JAXOPS_ROOT}/cmake/onednn.cmake")
endif()
include("${JAXOPS_ROOT}/cmake/cpu_kernels.cmake")
include("${JAXOPS_ROOT}/cmake/instruction_sets.cmake")

set(JAXOPS_CPU_ISAS "all" CACHE STRING "all, host (this CPU's best), test, or a list of names")
choose_instruction_sets(instruction_sets "${JAXOPS_CPU_ISAS}")
foreach(isa IN LISTS instruction_sets)
  if(JAXOPS_BUILT_KERNELS)
    install(PROGRAMS "${JAXOPS_BUILT_KERNELS}/libjaxops_cpu_${isa}.so" DESTINATION jaxops)
    continue()
  endif()
  add_kernel_library(${isa})
  install(TARGETS jaxops_cpu_${isa} LIBRARY DESTINATION jaxops)
endforeach()

file(GLOB module_sources CONFIGURE_DEPENDS module/*.cc)
# The module does little in each call, and -O3 would only lengthen the build.
add_compile_options(-O1)
nanobind_add_module(_cpu STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN jaxops NOMINSIZE
                    ${module_sources})
target_link_libraries(_cpu PRIVATE jaxops_common jaxops_xla ${CMAKE_DL_LIBS})
install(TARGETS _cpu LIBRARY DESTINATION jaxops)
