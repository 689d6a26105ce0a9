#include "core/gpu.h"

#include "core/allocator.h"
#include "core/launch.h"
#include "python/binding.h"
#include "python/gil.h"

// What minigrad.cuda needs of the driver and the allocator.
namespace mg::python {
namespace {

// For hooks, which the core calls with or without the GIL, and which must not fail.
template <class Use>
void with_function(const char* name, const Use& use) {
  with_gil([&] {
    try {
      use(callbacks[name]);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(name);
    }
  });
}

std::string ask_for_library(std::string_view name) {
  std::string path;
  with_function("find_library",
                [&](const py::object& find) { path = find(name).cast<std::string>(); });
  return path;
}

void take_back_updates(Device device, int64_t ticket) {
  with_function("take_back", [&](const py::object& take_back) { take_back(device, ticket); });
}

}  // namespace

void define_gpu(py::module_& module) {
  find_cuda_library = ask_for_library;
  on_stopped_updates = take_back_updates;
  module.def("_graph_launches", [] { return graph_launches.load(); });
  module.def("_cuda_version", [] { return cuda_driver ? cuda_driver->version() : 0; });
  module.def("_cuda_is_initialized", [] { return cuda_driver && cuda_driver->is_initialized(); });
  module.def("_has_cuda_library",
             [](std::string_view name) { return cuda_driver && cuda_driver->has_library(name); });
  module.def("_gpu_count", [] { return cuda_driver ? cuda_driver->count() : 0; });
  module.def("_current_gpu", [] { return current_gpu; });
  module.def("_set_gpu", [](int index) { return std::exchange(current_gpu, index); });
  module.def("_allows_tf32", [] { return allow_tf32.load(); });
  module.def("_allow_tf32", [](bool allowed) { allow_tf32 = allowed; });
  module.def("_gpu_properties", [](Device device) {
    const Gpu::Properties p = gpu_of(device).properties();
    return py::make_tuple(p.name, p.major, p.minor, p.total_memory, p.multiprocessors);
  });
  module.def("_synchronize",
             [](Device device) { run_unlocked([&] { gpu_of(device).synchronize(); }); });
  module.def("_device_memory", [](Device device) {
    const MemoryUse use = memory_use(resolved(device));
    return py::make_tuple(use.live, use.live + use.cached, use.most_live, use.most_held);
  });
  module.def("_reset_peaks", [](Device device) { reset_peaks(resolved(device)); });
  module.def("_empty_cache", [] {
    empty_cache({});
    const int count = cuda_driver && cuda_driver->is_initialized() ? cuda_driver->count() : 0;
    for (int8_t index = 0; index < count; ++index) empty_cache({DeviceType::CUDA, index});
  });
}

}  // namespace mg::python
