# Sets the C++ standard, and defines jaxops_common: the include path and warnings of native code.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH JAXOPS_ROOT)
add_library(jaxops_common INTERFACE)
target_include_directories(jaxops_common INTERFACE "${JAXOPS_ROOT}")
target_compile_options(jaxops_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${JAXOPS_TESTING}>:-Werror>>")
