find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE
                RESULT_VARIABLE pybind11_missing ERROR_QUIET)
if(pybind11_missing)
  message(FATAL_ERROR "The Python module needs pybind11. Run\n"
                      "  ${Python_EXECUTABLE} -m pip install pybind11 numpy PyYAML tqdm\n"
                      "or build only the C++ core with -DMINIGRAD_PYTHON=OFF.")
endif()

# pip keeps these in a new folder for each build. A copy gives a compiler cache the same paths.
file(REMOVE_RECURSE ${CMAKE_CURRENT_BINARY_DIR}/include)
file(COPY "${pybind11_include}/pybind11" DESTINATION include)

sources_in(sources python)
add_library(binding OBJECT ${sources})
target_include_directories(binding SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
target_link_libraries(binding PRIVATE Python::Module)
# Modules with the same tag share pybind11's base class, which sealing.cpp changes.
target_compile_definitions(binding PRIVATE PYBIND11_COMPILER_TYPE="_minigrad")
# Every file would compile pybind11's own functions again, which takes longer than the file itself.
set_target_properties(binding PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(frames.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The module shares its process with libraries that other compilers have built.
include(CheckLinkerFlag)
check_cxx_symbol_exists(__GLIBCXX__ cstddef MINIGRAD_USES_LIBSTDCXX)
if(NOT MINIGRAD_USES_LIBSTDCXX)
  # libc++ brings an unwinder. Unless GCC's comes first, the two mix, and other libraries crash.
  set(runtime -lgcc_s)
elseif(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  # The libstdc++ that Python or NumPy has loaded is often older than the compiler, as under conda.
  set(runtime -static-libstdc++ -Wl,--exclude-libs,ALL)
endif()
if(runtime AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  check_linker_flag(CXX "${runtime}" MINIGRAD_LINKS_RUNTIME)
endif()

function(add_module target folder)
  Python_add_library(${target} MODULE WITH_SOABI $<TARGET_OBJECTS:binding>)
  target_link_libraries(${target} PRIVATE ${ARGN} minigrad_core)
  if(MINIGRAD_LINKS_RUNTIME)
    target_link_options(${target} PRIVATE ${runtime})
  endif()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "$<1:${folder}>")
endfunction()

add_module(_C ${MINIGRAD_MODULE_DIR} ${back_end})
if(MINIGRAD_CUDA_CHECK)
  add_module(_C_nvcc ${PROJECT_BINARY_DIR}/nvcc/minigrad minigrad_cuda)
  add_module(_C_emulated ${PROJECT_BINARY_DIR}/emulated/minigrad minigrad_emulated minigrad_emulator)
endif()
