#include "core/profile.h"
#include "cpu/backend.h"
#include "cpu/thread_pool.h"
#include "minigrad.h"
#include "python/binding.h"

PYBIND11_MODULE(_C, module) {
  using namespace mg;
  using namespace mg::python;

  initialize();
  module.doc() = "The native core of minigrad. Only the names that minigrad exports are public.";
  module.attr("_callbacks") = callbacks = py::dict().release();
  define_errors(module);
  define_values(module);
  define_tensor_type(module);
  define_operation_type(module);
  define_overrides(module);
  define_functions(module);
  define_primitives(module);
  define_arrays(module);
  define_checksums(module);
  define_training(module);
  define_programs(module);
  define_models(module);
  define_guards(module);
  define_replaying(module);
  define_observing(module);
  define_gpu(module);
  define_host_calls(module);

  module.def("get_num_threads", cpu::num_threads, "The number of threads that operations may use.");
  module.def("set_num_threads", cpu::set_num_threads, py::arg("count"),
             "Set the number of threads that operations may use. Results do not depend on it.");
  module.def("_active_isa", cpu::active_isa_name);
  module.def("_supported_isas", [] {
    ListOf<"str"> names;
    for (const std::string& name : cpu::supported_isas()) names.append(name);
    return names;
  });
  module.def("_profile_clock", profile_clock);
  module.def("_start_profile", start_profile);
  module.def("_stop_profile", [] {
    ListOf<"tuple[str, str, float, int, int, int]"> runs;
    for (const KernelRun& r : stop_profile())
      runs.append(py::make_tuple(r.name, r.operands, r.flops, r.start, r.duration, r.thread));
    return runs;
  });
  module.def("_memory_use", [] {
    const MemoryUse use = memory_use({});
    return py::make_tuple(use.live, use.cached);
  });
  seal_classes(module);
}
