#include "program/control_flow.h"
#include "program/explicit.h"
#include "program/scan.h"
#include "program/trace.h"
#include "python/binding.h"
#include "python/effects.h"
#include "python/gil.h"

namespace mg::python {
namespace {

void without_gil(const std::function<void()>& work) {
  if (leaves_lock_alone) return work();
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    const Scoped nested(leaves_lock_alone, true);
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  outliving_exit([&] { PyEval_RestoreThread(thread); });
  if (failure) std::rethrow_exception(failure);
}

// How often the code that is being recorded has written the memory of an outside tensor so far.
int64_t times_written(const Tensor& tensor) {
  auto* const builder = dynamic_cast<Builder*>(context().recorder);
  if (!builder) return 0;
  const Program& program = builder->program;
  const std::vector<int> owners = memory_owners(program);
  std::vector<bool> shares(owners.size());
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const Tensor& source = builder->sources[i];
    shares[program.inputs[i]] = source && source->storage == tensor->storage;
  }
  int64_t count = 0;
  for (const Instruction& at : program.code) {
    for (size_t i = 0; i < at.inputs.size(); ++i) {
      count += at.op->writes_input(i) && shares[owners[at.inputs[i]]];
    }
  }
  return count;
}

Body as_body(py::handle function) {
  return [function](const Tensors& loop_vars) { return function(loop_vars).cast<Tensors>(); };
}

void define_explicit(py::module_& module) {
  py::class_<Job>(module, "_Job")
      .def("feeds",
           [](const Job& job) {
             ListOf<"str"> names;
             const Program& program = job.executable->program;
             for (size_t i = 0; i < job.sources.size(); ++i) {
               if (!job.sources[i]) names.append(program.values[program.inputs[i]].name);
             }
             return names;
           })
      .def("writes",
           [](const Job& job) {
             for (size_t i = 0; i < job.sources.size(); ++i) {
               const Tensor& source = job.sources[i];
               if (job.executable->written[i] && source && source != default_random_state())
                 return true;
             }
             return false;
           })
      .def("describe", describe_job)
      .def("plan_count", [](const Job& job) { return job.executable->plan_count(); })
      .def("run", [](const Job& job, py::handle place, const Tensors& feeds, py::list effects) {
        const Device device = place.is_none() ? job.natural_place(feeds) : place.cast<Device>();
        std::vector<Event> events;
        try {
          job.run(feeds, events, run_without_gil, device);
        } catch (const std::exception&) {
          deliver(events, effects);
          throw;
        }
        deliver(events, effects);
        return events.back().tensors;
      });

  py::class_<ExplicitBuilder, Builder, std::shared_ptr<ExplicitBuilder>>(module, "_ExplicitBuilder")
      .def(py::init<>())
      .def("note_parameter",
           [](ExplicitBuilder& self, const Tensor& x) { self.new_parameters.push_back(x); })
      .def("add_feed", &ExplicitBuilder::add_feed)
      .def("find",
           [](ExplicitBuilder& self, const std::string& name) {
             return Typed<"Tensor | None">(wrap(self.find(name)));
           })
      .def("name_of", &ExplicitBuilder::name_of)
      .def("set_name", &ExplicitBuilder::set_name)
      .def("parameters_behind", &ExplicitBuilder::parameters_behind)
      .def("varies", &ExplicitBuilder::varies)
      .def("evaluate", &ExplicitBuilder::evaluate)
      .def("clone", &ExplicitBuilder::clone)
      .def("make_job", &ExplicitBuilder::make_job)
      .def("differentiate", [](ExplicitBuilder& self, const Tensors& targets,
                               const MaybeTensors& seeds, const Tensors& inputs) {
        if (targets.size() != seeds.size())
          fail<ErrorKind::Value>("gradients: expected one gradient for each target");
        return from_gradients(self.differentiate(targets, seeds, inputs));
      });
}

void define_trace(py::module_& module) {
  py::class_<Trace, Builder, std::shared_ptr<Trace>>(module, "_Trace")
      .def(py::init<bool>())
      .def("free", [](Trace& self, const Tensor& outside,
                      const Dims& symbols) { self.free(outside, Ints(as_ints(symbols))); })
      .def("size_now", &Trace::size_now)
      .def("pinned_at",
           [](const Trace& self, int symbol) {
             const auto* fact = self.free_sizes.pinning(Dim::symbol(concat("n", symbol)));
             return Typed<"str | None">(fact ? py::cast(fact->line) : py::none());
           })
      .def("declare", &Trace::declare)
      .def("is_live", &Trace::is_live)
      .def("settle", &Trace::settle)
      .def("finish",
           [](Trace& self, py::handle undone_from) {
             self.finish(undone_from.is_none() ? std::nullopt
                                               : std::optional(undone_from.cast<size_t>()));
           })
      .def("plan_count", &Trace::plan_count)
      .def("writes", [](const Trace& self) { return self.changes_tensors(); })
      .def("difference", [](const Trace& self, const Trace& other) {
        return self.difference(other).value_or("");
      });
}

// name_of(source, argument) names an input that has no name of its own, or gives "".
std::string listing(const Builder& builder, const MaybeTensors& arguments, py::function name_of,
                    bool as_dot) {
  Program program = builder.recorded();
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const auto [argument, grad_of] = builder.origin(i);
    const Tensor source = builder.source(i, arguments);
    Value& value = program.values[program.inputs[i]];
    value.is_state = source || grad_of >= 0;
    if (!value.name.empty()) continue;
    value.name = grad_of >= 0 ? value_name(program, program.inputs[grad_of]) + ".grad"
                              : name_of(source, argument).cast<std::string>();
  }
  return as_dot ? to_dot(program) : to_text(program);
}

}  // namespace

void run_without_gil(const Plan& plan, const Tensors& inputs, std::vector<Event>& events) {
  without_gil([&] { plan.run(inputs, events); });
}

void define_programs(py::module_& module) {
  py::class_<Builder, std::shared_ptr<Builder>>(module, "_Builder")
      .def_readonly("id", &Builder::id)
      .def("emit",
           [](Builder& self, int64_t id, const Tensors& tensors) { self.emit(id, tensors); })
      .def("__len__", [](const Builder& self) { return self.recorded().code.size(); })
      .def("sources",
           [](const Builder& self, const MaybeTensors& arguments) {
             ListOf<"tuple[Tensor, bool]"> pairs;
             const std::vector<bool> written = written_inputs(self.recorded());
             for (size_t i = 0; i < self.sources.size(); ++i) {
               if (const Tensor source = self.source(i, arguments))
                 pairs.append(py::make_tuple(source, bool(written[i])));
             }
             return pairs;
           })
      .def("listing", listing);
  run_unlocked = without_gil;
  define_explicit(module);
  define_trace(module);

  // Sets this thread's recorder, or none, and returns what _restore_recorder() needs. Python keeps
  // a builder alive for as long as it is in use.
  module.def("_set_recorder", [](Typed<"_Builder | None"> given) {
    auto* const builder = given.cast<Builder*>();
    Context& now = context();
    return py::make_tuple(reinterpret_cast<uintptr_t>(std::exchange(now.recorder, builder)),
                          std::exchange(now.body, 0),
                          reinterpret_cast<uintptr_t>(std::exchange(now.random_state, nullptr)));
  });
  // Calls the function under a recorder, and then puts back every mode, however it has ended.
  module.def("_isolated", [](Builder& builder, Typed<"Callable[[], _R]"> function) {
    const Scoped whole(context(), context());
    const Scoped dtypes(autocast_dtypes, autocast_dtypes);
    const Scoped gpu(current_gpu, current_gpu);
    const Scoped floats(default_float(), default_float());
    auto* const trace = builder.has_strides ? nullptr : dynamic_cast<Trace*>(&builder);
    context().recorder = &builder;
    context().free_sizes = trace ? &trace->free_sizes : nullptr;
    const std::unique_ptr<int, decltype([](int* count) { --*count; })> counted(
        trace ? &++free_traces : nullptr);
    return Typed<"_R">(function());
  });
  module.def("_restore_recorder", [](uintptr_t recorder, uint64_t body, uintptr_t random_state) {
    context().recorder = reinterpret_cast<Recorder*>(recorder);
    context().body = body;
    context().random_state = reinterpret_cast<const Tensor*>(random_state);
  });
  module.def("_set_updating",
             [](bool updating) { return std::exchange(context().updating, updating); });
  module.def("_move_with_grad", move_with_grad);
  module.def("_in_body", [] { return context().body != 0; });
  module.def("_without", [](const Tensors& written, py::handle function) {
    const Scoped hiding(context().not_yet_written, &written);
    return function();
  });
  module.def("_times_written", times_written);
  module.def("_recorder_of", [](const Tensor& x) { return x->recorder; });

  module.def("_random_tick", [] { return random_tick(); });
  module.def("_max_size", [](Dim a, Dim b) { return max(a, b); });

  module.def("_cond", [](const Tensor& predicate, py::handle if_true, py::handle if_false) {
    return cond(predicate, as_body(if_true), as_body(if_false));
  });
  module.def("_scan", [](py::handle step, const Tensor& sequence, const Tensors& state,
                         bool reverse) { return scan(as_body(step), sequence, state, reverse); });
  module.def("_while_loop", [](py::handle condition, py::handle body, const Tensors& loop_vars) {
    return while_loop(as_body(condition), as_body(body), loop_vars);
  });
}

}  // namespace mg::python
