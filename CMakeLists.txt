# Builds every kernel for the host, under ASan and UBSan, with a check program for each op.
# It needs PyTorch's headers but no GPU and no nvcc. setup.py builds the Python package.
cmake_minimum_required(VERSION 3.20)
project(sat_ext LANGUAGES CXX)

set(SAT_EXT_SANITIZERS "address,undefined" CACHE STRING "Passed to -fsanitize")

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.util import find_spec; print(find_spec('torch').origin, end='')"
  OUTPUT_VARIABLE torch_init COMMAND_ERROR_IS_FATAL ANY)
cmake_path(REPLACE_FILENAME torch_init include OUTPUT_VARIABLE torch_headers)

file(STRINGS csrc/flags.txt flags)
add_compile_options(${flags} -O1 -g1 -Wall -Wextra -Wno-missing-field-initializers
                    -fsanitize=${SAT_EXT_SANITIZERS} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${SAT_EXT_SANITIZERS})
include_directories(csrc)
include_directories(SYSTEM ${torch_headers})

file(GLOB host_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp)
add_library(harness STATIC ${host_sources} csrc/checks/harness.cpp)

# csrc/cuda/OP.cu is compiled as C++, which makes it launch on the host.
enable_testing()
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
foreach(cuda_source ${cuda_sources})
  cmake_path(GET cuda_source STEM op)
  set_source_files_properties(${cuda_source} PROPERTIES LANGUAGE CXX)
  add_executable(check_${op} csrc/checks/${op}.cpp ${cuda_source})
  target_link_libraries(check_${op} PRIVATE harness)
  add_test(NAME ${op} COMMAND check_${op})
endforeach()
