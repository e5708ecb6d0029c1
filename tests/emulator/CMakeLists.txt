# The core with its .cu files compiled for the host. It is for tests, and is never shipped.
cmake_minimum_required(VERSION 3.24)
project(roiops_emulated LANGUAGES CXX)

option(SANITIZE "Build with ASan and UBSan" OFF)
add_compile_options(-O1 -Wno-unknown-pragmas -U_FORTIFY_SOURCE)
if(SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(../../csrc/core.cmake)
roiops_add_module(emulated_core)
# AVX-512's vector width on whatever instructions there are, so that its lane logic runs on any machine.
roiops_add_instruction_set(emulated_core wide 64 -Wno-psabi)
if(SANITIZE)
  # The vector kernels of pooling inline so much that optimising them costs more time than their tests save.
  list(FILTER ROIOPS_SIMD_SOURCES INCLUDE REGEX "/pooling/simd/")
  set_source_files_properties(${ROIOPS_SIMD_SOURCES} PROPERTIES
                              COMPILE_OPTIONS "-O0;--param=asan-instrumentation-with-call-threshold=0")
endif()

set(kernels ${ROIOPS_CUDA_SOURCES} planted_faults.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set(emulator scheduler.cpp races.cpp mutation.cpp source_lines.cpp)
target_sources(emulated_core PRIVATE ${kernels} ${emulator})
target_link_libraries(emulated_core PRIVATE ${CMAKE_DL_LIBS})
if(SANITIZE)
  # Checking the scheduler itself would take much of the tests' time.
  set_source_files_properties(${emulator} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all;-DROIOPS_ASAN")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # The race detector takes ThreadSanitizer's calls, which cannot be combined with ASan's. Clang's would not do,
  # since it leaves the copies of structs to that library's memcpy.
  set(calls --param=tsan-distinguish-volatile=1 --param=tsan-instrument-func-entry-exit=0)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-g1;-fsanitize=thread;${calls}")
  set_source_files_properties(${emulator} PROPERTIES COMPILE_OPTIONS "-O2;-DROIOPS_INSTRUMENTED")
endif()
target_include_directories(emulated_core PRIVATE include)
target_compile_definitions(emulated_core PRIVATE ROIOPS_EMULATED ROIOPS_TEST_ISA=wide ROIOPS_CUDA_VERSION="emulated" ROIOPS_CUDA_ARCHITECTURES="")
