file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(minigrad_tests main.cpp ${tests})
target_link_libraries(minigrad_tests PRIVATE minigrad_core ${back_end})
target_compile_options(minigrad_tests PRIVATE -O0)  # the core does the work; this builds faster
target_compile_definitions(minigrad_tests PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_precompile_headers(minigrad_tests PRIVATE ../core/op.h)

get_property(instruction_sets GLOBAL PROPERTY MINIGRAD_INSTRUCTION_SETS)
foreach(set IN LISTS instruction_sets)
  add_test(NAME core_${set} COMMAND minigrad_tests)
  set_tests_properties(core_${set} PROPERTIES ENVIRONMENT MINIGRAD_CPU_ISA=${set}
                                              SKIP_RETURN_CODE 77)
  if(NOT set STREQUAL "baseline")
    add_test(NAME weak_symbols_${set}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSET=${set}
                     "-DOBJECTS=$<TARGET_OBJECTS:simd_${set}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/weak_symbols.cmake)
  endif()
endforeach()
