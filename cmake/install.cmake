# The package that find_package(minigrad) finds: the core as a static library, and its headers.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/minigrad)

add_library(minigrad_archive STATIC)
target_link_libraries(minigrad_archive PRIVATE "$<BUILD_INTERFACE:minigrad_core;${back_end}>"
                      "$<$<BOOL:${with_cuda}>:CUDA::cudart_static;${CMAKE_DL_LIBS}>"
                      PUBLIC Threads::Threads)
set_target_properties(minigrad_archive PROPERTIES EXPORT_NAME archive OUTPUT_NAME minigrad)
target_compile_features(minigrad_archive INTERFACE cxx_std_20)
install(TARGETS minigrad_archive EXPORT targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT targets NAMESPACE minigrad:: FILE minigrad-targets.cmake DESTINATION ${package_folder})

install(CODE "set(source_folder [[${PROJECT_SOURCE_DIR}/csrc]])
              set(header_folder [[${PROJECT_BINARY_DIR}/include/minigrad]])")
install(SCRIPT cmake/headers.cmake)
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/minigrad DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

configure_file(cmake/minigrad-config.cmake.in package/minigrad-config.cmake @ONLY)
write_basic_package_version_file(package/minigrad-config-version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
