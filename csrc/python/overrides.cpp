#include "python/overrides.h"

namespace mg::python {
namespace {

thread_local bool overrides_enabled = true;

bool overrides(PyObject* object) {
  PyTypeObject* const type = Py_TYPE(object);
  return type != tensor_type && is_tensor(object) &&
         PySet_Contains(overriding_classes, reinterpret_cast<PyObject*>(type)) > 0;
}

}  // namespace

bool find_override(std::span<PyObject* const> args) {
  const auto holds_one = [](PyObject* arg) {
    if (!PyList_Check(arg) && !PyTuple_Check(arg)) return overrides(arg);
    PyObject** const items = PySequence_Fast_ITEMS(arg);
    return std::any_of(items, items + PySequence_Fast_GET_SIZE(arg), overrides);
  };
  return std::ranges::any_of(args, holds_one) && overrides_enabled;
}

PyObject* call_override(PyObject* function, PyObject* const* args, size_t count, PyObject* names) {
  return guarded<PyObject*>(nullptr, [&] {
    const py::object dispatch = callbacks["call_override"];
    std::vector<PyObject*> all = {function};
    all.insert(all.end(), args, args + count + (names ? PyTuple_GET_SIZE(names) : 0));
    return PyObject_Vectorcall(dispatch.ptr(), all.data(), count + 1, names);
  });
}

PyObject* call_override(const std::string& method, std::span<PyObject* const> args) {
  const auto function = py::reinterpret_steal<py::object>(
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(tensor_type), method.c_str()));
  return function ? call_override(function.ptr(), args.data(), args.size(), nullptr) : nullptr;
}

void define_overrides(py::module_& module) {
  module.def("_note_overriding", [](py::type cls) {
    if (!overriding_classes) overriding_classes = py::set().release().ptr();
    if (PySet_Add(overriding_classes, cls.ptr()) != 0) throw py::error_already_set();
  });
  module.def("_overrides_enabled", [] { return overrides_enabled; });
  module.def("_enable_overrides", [](bool on) { return std::exchange(overrides_enabled, on); });
}

}  // namespace mg::python
