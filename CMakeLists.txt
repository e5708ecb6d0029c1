# Driven by setup.py, which finds nvcc and chooses the architectures.
cmake_minimum_required(VERSION 3.24)
project(roiops LANGUAGES CXX)

# Ninja counts only processors, and a laptop can have more of those than it has memory for compilers.
cmake_host_system_information(RESULT megabytes QUERY AVAILABLE_PHYSICAL_MEMORY)
math(EXPR jobs "1 + ${megabytes} / 1500")
set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})
set(CMAKE_JOB_POOL_COMPILE compilers)

# A target takes settings such as CMAKE_CUDA_COMPILER_LAUNCHER only from languages that are enabled before it.
if(ROIOPS_CUDA)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    message(FATAL_ERROR "roiops needs nvcc 11.8 or later, got ${CMAKE_CUDA_COMPILER_VERSION}. "
                        "Set ROIOPS_CUDA=0 to build for the CPU alone.")
  endif()
endif()

include(csrc/core.cmake)
roiops_add_module(_core)
roiops_add_instruction_set(_core baseline 16)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_core PRIVATE ROIOPS_X86)
  roiops_add_instruction_set(_core avx2 32 -mavx2 -mfma -mf16c)
  roiops_add_instruction_set(_core avx512 64 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
endif()

# For tools/wheel.sh. A current compiler needs a newer libstdc++ than old systems have, so the core takes a private
# copy. It exports none of it, and shares no state with torch's pybind11, so no C++ object passes between the two.
if(ROIOPS_PORTABLE)
  file(WRITE ${CMAKE_BINARY_DIR}/exports.map "{ global: PyInit__core; local: *; };")
  target_link_options(_core PRIVATE -static-libstdc++ LINKER:--version-script=${CMAKE_BINARY_DIR}/exports.map)
  target_compile_definitions(_core PRIVATE PYBIND11_STDLIB="_roiops")
endif()

if(ROIOPS_CUDA)
  target_sources(_core PRIVATE ${ROIOPS_CUDA_SOURCES})
  # The runtime is static, so that the module imports with no driver and beside any build of torch.
  set_target_properties(_core PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  # NDEBUG would delete the device-side asserts.
  target_compile_options(_core PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-UNDEBUG;--fmad=false;--resource-usage>")
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_core PRIVATE ROIOPS_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
                                           ROIOPS_CUDA_ARCHITECTURES="${architectures}")
endif()
