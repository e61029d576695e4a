# Builds the CPU kernels. If this fails, pyproject.toml has the package installed without them.
cmake_minimum_required(VERSION 3.20)
project(gpugraph LANGUAGES CXX)

option(GPUGRAPH_EMULATE_AVX512 "Build the AVX-512 tiling from AVX2 instructions, to test it" OFF)
set(GPUGRAPH_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The CPU kernels need the vector extensions of GCC or Clang")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(source gpugraph/backends/cpu/native)
# The kernels say where they fuse a multiply and an add, and rely on IEEE rules elsewhere.
set(options -Wall -Wextra -fno-fast-math -ffp-contract=off)
if(GPUGRAPH_SANITIZE)
  add_compile_options(-fsanitize=${GPUGRAPH_SANITIZE} -fno-sanitize-recover=all -g1 -Og)
  add_compile_definitions(GPUGRAPH_SANITIZE)
  add_link_options(-fsanitize=${GPUGRAPH_SANITIZE})
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN gpugraph
  ${source}/arrays.cpp
  ${source}/copy.cpp
  ${source}/elementwise.cpp
  ${source}/gradients.cpp
  ${source}/indexing.cpp
  ${source}/memory.cpp
  ${source}/module.cpp
  ${source}/operands.cpp
  ${source}/products.cpp
  ${source}/queue.cpp
  ${source}/queue_matmul.cpp
  ${source}/queue_norms.cpp
  ${source}/queue_selection.cpp
  ${source}/queue_trellis.cpp
  ${source}/queue_windows.cpp
  ${source}/random.cpp
  ${source}/reductions.cpp
  ${source}/threads.cpp)
target_compile_options(_native PRIVATE ${options})
target_link_libraries(_native PRIVATE Python::NumPy Threads::Threads)

function(add_kernels level file lanes)
  add_library(${level} OBJECT ${source}/simd/${file}.cpp)
  target_compile_definitions(${level} PRIVATE GPUGRAPH_LEVEL=${level} GPUGRAPH_LANES=${lanes})
  target_compile_options(${level} PRIVATE ${options} ${ARGN})
  # A tile uses every register, so it spills if GCC reorders it before allocating them, or
  # allocates them loop by loop.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${level} PRIVATE -fno-tree-ter -fno-schedule-insns -fira-region=one)
  endif()
  target_link_libraries(_native PRIVATE ${level})
endfunction()

add_kernels(baseline kernels 4)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" GPUGRAPH_X86)
if(GPUGRAPH_X86)
  target_compile_definitions(_native PRIVATE GPUGRAPH_X86)
  add_kernels(avx2 kernels 8 -mavx2 -mfma)
  if(GPUGRAPH_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE GPUGRAPH_EMULATE_AVX512)
    add_kernels(avx512 kernels 16 -mavx2 -mfma -Wno-psabi)
  else()
    # GCC 12 warns about its own AVX-512 header.
    set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx2 -mfma
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    add_kernels(avx512 kernels 16 ${avx512})
    include(CheckCXXSourceCompiles)
    set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
    check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }"
      GPUGRAPH_BFLOAT16)
    if(GPUGRAPH_BFLOAT16)
      target_compile_definitions(_native PRIVATE GPUGRAPH_BFLOAT16)
      add_kernels(bfloat16 bfloat16 16 ${avx512} -mavx512bf16)
    endif()
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION gpugraph/backends/cpu)
