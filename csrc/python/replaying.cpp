#include "program/trace.h"
#include "python/effects.h"
#include "python/guards.h"

// One call of a compiled function by one trace. It is native, since small calls take microseconds.
namespace mg::python {
namespace {

// The fields of `_Parts`, and the `OUTCOMES`, in minigrad/_tracing/trace.py.
enum Field {
  kGuards,
  kBuilder,
  kInputCount,
  kDefaults,
  kDevice,
  kCatchUp,
  kAdopt,
  kConditions,
  kPreparations,
  kEffects,
  kFinish,
  kPatience,
  kOutcomes
};
enum { kMisfit, kUndone, kUnfit, kFits };

// A cast would look up the class in pybind11's tables at each call.
template <class T>
const T* native(py::handle object) {
  static const auto* const type = py::detail::get_type_info(typeid(T));
  if (Py_TYPE(object.ptr()) != type->type) return object.cast<const T*>();
  return reinterpret_cast<py::detail::instance*>(object.ptr())
      ->get_value_and_holder(type)
      .template value_ptr<T>();
}

py::object attempt(py::handle parts, py::handle args, py::handle kwargs, bool only_asks) {
  const auto part = [&](Field which) { return py::handle(PyTuple_GET_ITEM(parts.ptr(), which)); };
  const auto outcome = [&](int which) {
    return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(part(kOutcomes).ptr(), which));
  };
  const auto holds = [&](Field which) {
    return part(which).is_none() || part(which)().ptr() == Py_True;
  };
  const Context& now = context();
  if (now.recorder || now.body || now.detects_anomalies || now.checkpoint || !holds(kCatchUp))
    return outcome(kMisfit);

  static PyObject* const device_name = PyUnicode_InternFromString("device");
  const py::object device = part(kDefaults).attr(device_name);
  if (!device.is(part(kDevice)) && !device.equal(part(kDevice))) return outcome(kMisfit);
  const py::object found = native<Guards>(part(kGuards))->match(args, kwargs);
  if (!PyList_Check(found.ptr())) return outcome(kMisfit);
  const py::object given = part(kAdopt).is_none() ? found : part(kAdopt)(found);
  if (given.is_none()) return outcome(kMisfit);
  SmallVector<Tensor, 32> tensors;
  const Py_ssize_t count = PyLong_AsSsize_t(part(kInputCount).ptr());
  tensors.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) tensors.push_back(unwrap(PyList_GET_ITEM(given.ptr(), i)));
  Trace::Bound call;
  const Trace* const trace = part(kBuilder).is_none() ? nullptr : native<Trace>(part(kBuilder));
  if (trace && !trace->bind({tensors.data(), tensors.size()}, call)) return outcome(kMisfit);
  if (!holds(kConditions)) return outcome(kMisfit);
  if (only_asks || !trace) return outcome(kFits);

  try {
    for (py::handle prepare : py::reinterpret_borrow<py::tuple>(part(kPreparations))) prepare();
  } catch (const py::error_already_set& error) {
    if (!error.matches(exception_type(ErrorKind::Trace))) throw;
    return outcome(kUnfit);
  }
  std::vector<Event> events;
  Trace::Outcome ended;
  try {
    ended = trace->run(call, events, run_without_gil, PyLong_AsLong(part(kPatience).ptr()));
  } catch (const std::exception&) {
    deliver(events, part(kEffects));
    throw;
  }
  if (ended != Trace::kDone) return outcome(ended == Trace::kUndone ? kUndone : kUnfit);
  py::object result;
  deliver(events, part(kEffects), [&] {
    const Tensors& results = events.back().tensors;
    result = part(kFinish).is_none() ? wrap(results[0]) : part(kFinish)(results, found);
  });
  return result;
}

}  // namespace

void define_replaying(py::module_& module) { module.def("_attempt", attempt); }

}  // namespace mg::python
