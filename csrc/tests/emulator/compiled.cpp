#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "tests/emulator/emulator.h"

// Kernels that are generated at run time. The code of a library is the CUDA source that NVRTC has
// just accepted, which the host's compiler (CXX, or c++) builds again as a shared object.
namespace mg::emulator {
namespace {

// All that such a kernel uses of CUDA. The loader points `emulated` at the real things.
constexpr char kPrelude[] = R"(
#include <math.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
struct Index { unsigned x, y, z; };
void* emulated[5];
#define threadIdx (*static_cast<Index*>(emulated[0]))
#define blockIdx (*static_cast<Index*>(emulated[1]))
#define blockDim (*static_cast<Index*>(emulated[2]))
#define gridDim (*static_cast<Index*>(emulated[3]))
static double erfinv(double y) { return reinterpret_cast<double (*)(double)>(emulated[4])(y); }
static float erfinv(float y) { return erfinv(double{y}); }
)";

// A misaligned access traps, as it does on a GPU. A preloaded sanitizer is not for the compiler.
constexpr char kCommand[] =
    "env -u LD_PRELOAD ${CXX:-c++} -std=c++20 -w -shared -fPIC -ffp-contract=off "
    "-fsanitize=alignment -fsanitize-undefined-trap-on-error";

void* build(const char* source) {
  std::string folder = std::filesystem::temp_directory_path() / "minigrad-kernel-XXXXXX";
  require(mkdtemp(folder.data()), cudaErrorOperatingSystem);
  const std::string input = folder + "/kernel.cpp", output = folder + "/kernel.so";
  std::ofstream(input) << kPrelude << source;
  const std::string command = kCommand + (" '" + input + "' -o '" + output + "'");
  void* library = std::system(command.c_str()) == 0 ? dlopen(output.c_str(), RTLD_NOW) : nullptr;
  std::filesystem::remove_all(folder);
  require(library, cudaErrorInvalidKernelImage);

  void* const things[] = {&threadIdx, &blockIdx, &blockDim, &gridDim,
                          reinterpret_cast<void*>(static_cast<double (*)(double)>(::erfinv))};
  memcpy(dlsym(library, "emulated"), things, sizeof things);
  return library;
}

}  // namespace
}  // namespace mg::emulator

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  return mg::emulator::api([&] {
    *library = static_cast<cudaLibrary_t>(mg::emulator::build(static_cast<const char*>(code)));
  });
}

// The handle is the function's address, which is what enqueue() takes.
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return mg::emulator::api([&] {
    *kernel = static_cast<cudaKernel_t>(dlsym(library, name));
    mg::emulator::require(*kernel, cudaErrorSymbolNotFound);
  });
}
