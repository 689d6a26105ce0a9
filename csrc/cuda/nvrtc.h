#pragma once

#include <string>

// The little of NVRTC's interface that fused.cu uses. The library is optional, and is loaded at run
// time, so the build does not need its header.
namespace mg::cuda::nvrtc {

using Program = struct Opaque*;
enum Result : int { kSuccess = 0, kCompilationFailed = 6 };

using Version = Result(int* major, int* minor);
using CreateProgram = Result(Program*, const char* source, const char* name, int header_count,
                             const char* const* headers, const char* const* header_names);
using CompileProgram = Result(Program, int option_count, const char* const* options);
using DestroyProgram = Result(Program*);
using GetCUBINSize = Result(Program, size_t*);
using GetCUBIN = Result(Program, char*);
using GetProgramLogSize = Result(Program, size_t*);
using GetProgramLog = Result(Program, char*);
using GetErrorString = const char*(Result);

// What cudaLibraryLoadData() takes. The emulator cannot run machine code for a GPU.
inline const void* loadable([[maybe_unused]] const std::string& machine_code,
                            [[maybe_unused]] const std::string& source) {
#ifdef MINIGRAD_CUDA_EMULATED
  return source.c_str();
#else
  return machine_code.data();
#endif
}

}  // namespace mg::cuda::nvrtc
