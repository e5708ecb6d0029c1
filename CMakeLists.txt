# Driven by setup.py, which finds nvcc and chooses the architectures.
cmake_minimum_required(VERSION 3.24)
project(roiops LANGUAGES CXX)

include(csrc/core.cmake)
roiops_add_module(_core)
roiops_add_instruction_set(_core baseline 16)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_core PRIVATE ROIOPS_X86)
  roiops_add_instruction_set(_core avx2 32 -mavx2 -mfma -mf16c)
  roiops_add_instruction_set(_core avx512 64 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
endif()

if(ROIOPS_CUDA)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(FATAL_ERROR "roiops needs nvcc 11.8 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
                        "Set ROIOPS_CUDA=0 to build for the CPU alone.")
  endif()
  target_sources(_core PRIVATE ${ROIOPS_CUDA_SOURCES})
  # The runtime is static, so that the module imports with no driver and beside any build of torch.
  set_target_properties(_core PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  # NDEBUG would delete the device-side asserts.
  target_compile_options(_core PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-UNDEBUG;--fmad=false;--threads=0;--resource-usage>")
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_core PRIVATE ROIOPS_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
                                           ROIOPS_CUDA_ARCHITECTURES="${architectures}")
endif()
