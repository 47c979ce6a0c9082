# Enables CUDA, and defines jaxops_cudnn: the cuDNN under CUDNN_ROOT, else NVIDIA's Python
# package, else any that CMake finds. That copy serves the build alone. At run time
# jaxops/_core/native.py loads the one that JAX uses.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

enable_language(CUDA)
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  if(architecture MATCHES "^([0-9]+)" AND CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "CUDA architecture ${architecture} is too old; jaxops needs 80 or later.")
  endif()
endforeach()

if(NOT CUDNN_ROOT AND DEFINED ENV{CUDNN_ROOT})
  set(CUDNN_ROOT "$ENV{CUDNN_ROOT}")
endif()
foreach(package nvidia-cudnn-cu13 nvidia-cudnn-cu12)
  if(NOT CUDNN_ROOT)
    python_package_file(header ${package} "/include/cudnn.h")
    string(REPLACE "/include/cudnn.h" "" CUDNN_ROOT "${header}")
  endif()
endforeach()
# Not cached: pip's build environment, which may hold the package, lasts for one build.
find_path(cudnn_include_dir cudnn.h HINTS "${CUDNN_ROOT}/include" NO_CACHE)
find_library(cudnn_library libcudnn.so.9 HINTS "${CUDNN_ROOT}/lib" "${CUDNN_ROOT}/lib64" NO_CACHE)
if(NOT cudnn_include_dir OR NOT cudnn_library)
  message(FATAL_ERROR
    "No cuDNN 9 was found. Run `pip install nvidia-cudnn-cu13`, or point to one with "
    "`-C cmake.define.CUDNN_ROOT=<prefix>`.")
endif()

add_library(jaxops_cudnn INTERFACE)
target_include_directories(jaxops_cudnn SYSTEM INTERFACE
                           "${cudnn_include_dir}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(jaxops_cudnn INTERFACE "${cudnn_library}")
