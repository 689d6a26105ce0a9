#include "python/binding.h"

// pybind11 makes an object in __new__ and its value in __init__, and each method trusts that both
// ran. Here the two are one step, and nothing else can make an object.
namespace mg::python {
namespace {

PyObject* construct_whole(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  return guarded<PyObject*>(nullptr, [&] {
    auto self = py::reinterpret_steal<py::object>(py::detail::make_new_instance(type));
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_Call(self.attr("__init__").ptr(), args, keywords));
    return result ? self.release().ptr() : nullptr;
  });
}

}  // namespace

void seal_classes(py::module_& module) {
  // pybind11's base class aborts if it is called. CMakeLists.txt makes it this module's own.
  auto* const base = reinterpret_cast<PyTypeObject*>(py::detail::get_internals().instance_base);
  base->tp_new = [](PyTypeObject* type, PyObject*, PyObject*) {
    return PyErr_Format(PyExc_TypeError, "cannot create '%s' instances", type->tp_name);
  };
  base->tp_flags &= ~Py_TPFLAGS_BASETYPE;
  for (const auto& [name, value] : py::dict(module.attr("__dict__"))) {
    auto* const type = reinterpret_cast<PyTypeObject*>(value.ptr());
    if (!PyType_Check(value.ptr()) || !py::detail::get_type_info(type)) continue;
    // The oldest protocols of pickle would call the base class, whose error names no cause.
    if (!value.attr("__dict__").contains("__reduce__")) {
      const auto refuse = [](py::handle self) {
        fail<ErrorKind::Type>("cannot copy or pickle a ", Py_TYPE(self.ptr())->tp_name);
      };
      value.attr("__reduce__") = py::cpp_function(refuse, py::is_method(value));
    }
    // With a tp_new of its own, Python also refuses the __new__ of its bases as unsafe.
    type->tp_new = construct_whole;
    type->tp_init = [](PyObject*, PyObject*, PyObject*) { return 0; };
    type->tp_flags &= ~Py_TPFLAGS_BASETYPE;
  }
}

}  // namespace mg::python
