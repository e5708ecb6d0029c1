# The sources and flags of the core, shared by the shipped module and the tests' emulated one.
set(ROIOPS_CSRC ${CMAKE_CURRENT_LIST_DIR})
file(GLOB_RECURSE ROIOPS_BINDINGS CONFIGURE_DEPENDS ${ROIOPS_CSRC}/bindings/*.cpp)
file(GLOB_RECURSE ROIOPS_CUDA_SOURCES CONFIGURE_DEPENDS ${ROIOPS_CSRC}/cuda/*.cu)
file(GLOB_RECURSE ROIOPS_CPU_SOURCES CONFIGURE_DEPENDS ${ROIOPS_CSRC}/cpu/*.cpp)
# The sources in a family's simd/ folder are compiled once for each instruction set.
set(ROIOPS_SIMD_SOURCES ${ROIOPS_CPU_SOURCES})
list(FILTER ROIOPS_SIMD_SOURCES INCLUDE REGEX "/simd/[^/]+$")
list(REMOVE_ITEM ROIOPS_CPU_SOURCES ${ROIOPS_SIMD_SOURCES})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(${ROIOPS_CSRC})
# A fused multiply-add rounds differently, and would make devices disagree about IoUs and bin edges.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# One more copy of the vector kernels in `module`, built with the flags that follow.
function(roiops_add_instruction_set module name vector_bytes)
  add_library(${module}_${name} OBJECT ${ROIOPS_SIMD_SOURCES})
  target_compile_definitions(${module}_${name} PRIVATE ROIOPS_ISA=${name} ROIOPS_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${module}_${name} PRIVATE ${ARGN})
  target_link_libraries(${module} PRIVATE ${module}_${name})
endfunction()

# The bindings and the CPU code. The caller adds the vector kernels.
function(roiops_add_module module)
  Python_add_library(${module} MODULE WITH_SOABI ${ROIOPS_BINDINGS} ${ROIOPS_CPU_SOURCES})
  target_compile_definitions(${module} PRIVATE ROIOPS_MODULE=${module})
  # Parsing pybind11 and compiling its own code take most of a binding file's time, so they are done once.
  set_source_files_properties(${ROIOPS_BINDINGS} PROPERTIES UNITY_GROUP bindings)
  set_target_properties(${module} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_link_libraries(${module} PRIVATE pybind11::headers)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${module} PRIVATE OpenMP::OpenMP_CXX)
  else()
    message(WARNING "This compiler has no OpenMP, so the CPU kernels will use one thread")
  endif()
endfunction()
