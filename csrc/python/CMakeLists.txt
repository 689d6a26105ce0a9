find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_include())"
                OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE
                RESULT_VARIABLE pybind11_missing ERROR_QUIET)
if(pybind11_missing)
  message(FATAL_ERROR "The Python module needs pybind11. Run\n"
                      "  ${Python_EXECUTABLE} -m pip install pybind11 numpy tqdm\n"
                      "or build only the C++ core with -DMINIGRAD_PYTHON=OFF.")
endif()

sources_in(sources python)
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_include_directories(_C SYSTEM PRIVATE ${pybind11_include})
target_link_libraries(_C PRIVATE minigrad_core)
# Every file would compile pybind11's own functions again, which takes longer than the file itself.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                    LIBRARY_OUTPUT_DIRECTORY "$<1:${MINIGRAD_MODULE_DIR}>")
