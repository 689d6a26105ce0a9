cmake_minimum_required(VERSION 3.25)
file(STRINGS minigrad/_version.py version REGEX __version__)
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" version "${version}")
project(minigrad VERSION ${version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS minigrad/_version.py)

option(MINIGRAD_PYTHON "Build the Python module" ON)
option(MINIGRAD_TESTS "Build the C++ tests" ON)
option(MINIGRAD_WERROR "Treat warnings as errors" OFF)
set(MINIGRAD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc and a GPU are here")
set(MINIGRAD_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. By default the GPUs here, or else 75")
option(MINIGRAD_CUDA_CHECK "Also build test modules with nvcc and over the emulator" OFF)
set(MINIGRAD_BASELINE_VECTOR_BYTES 16 CACHE STRING
    "Vector width of the baseline loops; 64 tests the AVX-512 shapes on any processor")
set(MINIGRAD_MODULE_DIR "${PROJECT_SOURCE_DIR}/minigrad" CACHE PATH "Where the Python module goes")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(csrc/cuda/toolkit.cmake)

set(warnings -Wall -Wextra -Wno-sign-compare -Wno-psabi $<$<BOOL:${MINIGRAD_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
# Only the vector loops gain from -O3; everything else builds faster without it.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
include_directories(csrc)
find_package(Threads REQUIRED)

function(sources_in variable)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/csrc/\\1/*.cpp")
  file(GLOB found CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Objects and not an archive: each file registers what it defines, and nothing else refers to it.
sources_in(sources core autograd ops program model cpu)
add_library(minigrad_core OBJECT ${sources} csrc/minigrad.cpp)
target_link_libraries(minigrad_core PUBLIC Threads::Threads)
# These folders each compile as one unit, in a third of the time, since their files would all
# instantiate the same templates. So names in anonymous namespaces are distinct within a folder.
set_target_properties(minigrad_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder core autograd ops program model)
  sources_in(unit ${folder})
  set_source_files_properties(${unit} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# Parsing the standard headers would otherwise take half the time of each kernel file.
target_precompile_headers(minigrad_core PRIVATE <algorithm> <atomic> <cmath> <functional> <map>
                          <memory> <mutex> <optional> <ranges> <span> <string> <unordered_map> <vector>)

# The vector loops, once per instruction set. See csrc/cpu/isa.h.
function(add_instruction_set name vector_bytes)
  sources_in(sources cpu/simd)
  add_library(simd_${name} OBJECT ${sources})
  target_compile_definitions(simd_${name} PRIVATE
                             MINIGRAD_ISA=${name} MINIGRAD_VECTOR_BYTES=${vector_bytes})
  target_compile_options(simd_${name} PRIVATE
                         $<$<CONFIG:Release>:-O3> -ffp-contract=fast -fno-math-errno ${ARGN})
  # From version 13, GCC leaves a loop with few sums unfused. A product would then round by the size
  # of its tiles, and so by the number of threads.
  target_compile_options(simd_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
  target_sources(minigrad_core INTERFACE $<TARGET_OBJECTS:simd_${name}>)
  set_property(GLOBAL APPEND PROPERTY MINIGRAD_INSTRUCTION_SETS ${name})
endfunction()

add_instruction_set(baseline ${MINIGRAD_BASELINE_VECTOR_BYTES})
# The compiler's target, which on macOS need not be the system's processor.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MINIGRAD_X86_64)
if(MINIGRAD_X86_64)
  add_instruction_set(avx2 32 -mavx2 -mfma -mf16c)
  # BF16 instructions come only from intrinsics, in loops that has_pair_products() guards.
  add_instruction_set(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c
                      -mbmi2)
endif()

enable_testing()
add_subdirectory(csrc/cuda)
if(with_cuda)
  set(back_end minigrad_cuda)
endif()

include(cmake/install.cmake)
if(MINIGRAD_PYTHON)
  add_subdirectory(csrc/python)
endif()
if(MINIGRAD_TESTS)
  add_subdirectory(csrc/tests)
endif()
