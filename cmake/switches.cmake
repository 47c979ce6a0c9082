# Checks JAXOPS_ONEDNN and JAXOPS_CUDA before anything is built, and finds nvcc.

foreach(switch JAXOPS_ONEDNN JAXOPS_CUDA)
  string(TOUPPER "${${switch}}" value)
  # CMake takes any unknown word for ON.
  if(NOT value MATCHES "^(AUTO|ON|1|YES|TRUE|Y|OFF|0|NO|FALSE|N|)$")
    message(FATAL_ERROR "${switch} is '${${switch}}'; set it to ON, OFF or AUTO.")
  endif()
  set(${switch} "${value}")
endforeach()

if(JAXOPS_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
               PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER AND JAXOPS_CUDA STREQUAL "AUTO")
    message(STATUS "No nvcc was found, so the CUDA backend is not built.")
  elseif(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR
      "JAXOPS_CUDA=${JAXOPS_CUDA} needs nvcc, and none was found. Put the CUDA toolkit's bin "
      "folder on the PATH, or name nvcc in CUDACXX, or build for the CPU alone: "
      "`JAXOPS_CUDA=OFF pip install .`")
  endif()
endif()
