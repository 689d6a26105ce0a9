# The back end, as objects that register themselves.
file(GLOB sources CONFIGURE_DEPENDS *.cu)

# NVRTC compiles fused groups at run time, from the same functions as the kernels here.
file(READ functions.h functions)
foreach(header core/formulas.h core/halves.h)
  file(READ ../${header} text)
  string(REPLACE "#include \"${header}\"" "${text}" functions "${functions}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS functions.h ../${header})
endforeach()
string(REPLACE [[#include "core/any_device.h"]] "#define MINIGRAD_ANY_DEVICE __device__"
       functions "${functions}")
file(CONFIGURE OUTPUT cuda/functions_source.h CONTENT "R\"source(@functions@)source\"\n" @ONLY)

if(with_cuda OR MINIGRAD_CUDA_CHECK)
  set(CMAKE_CUDA_STANDARD 20)
  # CMake before 3.25.2 does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_library(minigrad_cuda OBJECT ${sources})
  set_target_properties(minigrad_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(minigrad_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  # Without all-warnings, calling the host from device code is only a warning.
  target_compile_options(minigrad_cuda PRIVATE --expt-relaxed-constexpr --threads=0
                         "$<$<OR:$<BOOL:${MINIGRAD_WERROR}>,$<BOOL:${MINIGRAD_CUDA_CHECK}>>:SHELL:-Werror all-warnings>")
  # As in fused groups, so that fusion changes no bit.
  set_source_files_properties(elementwise.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
  # The run-time library is static, so that the module loads without a driver.
  target_link_libraries(minigrad_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()

if(MINIGRAD_CUDA_CHECK)
  add_subdirectory(../tests/emulator emulator)
endif()
