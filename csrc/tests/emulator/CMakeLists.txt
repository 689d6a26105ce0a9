file(GLOB emulator CONFIGURE_DEPENDS *.cpp)
list(FILTER emulator EXCLUDE REGEX "/(emulator_test|prototypes)\\.cpp$")
add_library(minigrad_emulator OBJECT ${emulator})
target_include_directories(minigrad_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(minigrad_emulator PUBLIC MINIGRAD_CUDA_EMULATED)
target_link_libraries(minigrad_emulator PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# A GPU faults on a misaligned access, and so does code that is built with these.
set(device_options -O1 -g1 -fsanitize=alignment -fsanitize-undefined-trap-on-error
                   -Wno-unknown-pragmas)

# The back end as C++. A property of a source holds only for the targets of this directory.
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_library(minigrad_emulated OBJECT ${sources})
target_include_directories(minigrad_emulated PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/..)
target_compile_options(minigrad_emulated PRIVATE ${device_options})
target_link_libraries(minigrad_emulated PUBLIC minigrad_emulator)

add_executable(emulator_tests emulator_test.cpp ${PROJECT_SOURCE_DIR}/csrc/core/error.cpp)
target_compile_options(emulator_tests PRIVATE ${device_options})
target_link_libraries(emulator_tests PRIVATE minigrad_emulator)
add_test(NAME emulator_guards COMMAND emulator_tests)
add_test(NAME emulator_guards_without_keys COMMAND emulator_tests)
set_tests_properties(emulator_guards_without_keys PROPERTIES ENVIRONMENT MINIGRAD_EMULATOR_KEYS=0)
