cmake_minimum_required(VERSION 3.22...3.31)
project(jaxops LANGUAGES CXX)

set(JAXOPS_ONEDNN "AUTO" CACHE STRING "ON, OFF, or AUTO to use oneDNN if it is found")
set(JAXOPS_CUDA "OFF" CACHE STRING "ON, OFF, or AUTO to build the CUDA backend if nvcc is found")
option(JAXOPS_TESTING "Make warnings errors" OFF)
option(JAXOPS_SANITIZE "Build the CPU backend with AddressSanitizer and UBSan" OFF)
set(JAXOPS_BUILT_KERNELS "" CACHE PATH "A folder of CPU kernel libraries built from these sources")

include(cmake/switches.cmake)
include(cmake/compiler.cmake)
if(APPLE)
  set(CMAKE_INSTALL_RPATH "@loader_path")
else()
  set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
include(cmake/python_packages.cmake)

python_package_file(XLA_FFI_HEADER jaxlib "xla/ffi/api/ffi.h")
if(NOT XLA_FFI_HEADER)
  message(FATAL_ERROR "XLA's FFI headers come with jaxlib: run `pip install jaxlib`.")
endif()
string(REPLACE "/xla/ffi/api/ffi.h" "" XLA_INCLUDE_DIR "${XLA_FFI_HEADER}")

add_library(jaxops_xla INTERFACE)
target_include_directories(jaxops_xla SYSTEM INTERFACE "${XLA_INCLUDE_DIR}")

add_subdirectory(ffi/cpu)
if(JAXOPS_CUDA AND CMAKE_CUDA_COMPILER)
  add_subdirectory(ffi/cuda)
endif()
