#include <bit>

#include "python/binding.h"

// The Python state that a trace depends on, as a flat list that is checked before every replay.
namespace mg::python {
namespace {

// The same object, or an equal number, string or tuple of the same types.
bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a))
    return py::handle(a).equal(py::handle(b));
  if (!PyTuple_Check(a) || PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
    if (!same_value(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
  }
  return true;
}

// The value in a place, or `missing`. The holder is a dict, a list or a closure cell, and a key of
// Ellipsis asks for its length. For any other holder the key is the name of an attribute.
py::object read_place(py::handle holder, py::handle key, py::handle missing) {
  PyObject *const raw = holder.ptr(), *value = nullptr;
  if (key.ptr() == Py_Ellipsis) return py::int_(py::len(holder));
  if (PyDict_Check(raw)) {
    value = PyDict_GetItemWithError(raw, key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
  } else if (PyCell_Check(raw)) {
    value = PyCell_GET(raw);
  } else if (PyList_Check(raw) && PyLong_Check(key.ptr())) {
    const Py_ssize_t index = PyLong_AsSsize_t(key.ptr());
    if (index >= 0 && index < PyList_GET_SIZE(raw)) value = PyList_GET_ITEM(raw, index);
  } else {
    return py::getattr(holder, key, missing);
  }
  return py::reinterpret_borrow<py::object>(value ? value : missing.ptr());
}

// The list holds tuples that begin (holder, key, expected). Gives the first that fails, or None.
py::object first_changed(const py::list& guards, py::handle missing) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(guards.ptr()); ++i) {
    PyObject* const guard = PyList_GET_ITEM(guards.ptr(), i);
    const py::object value =
        read_place(PyTuple_GET_ITEM(guard, 0), PyTuple_GET_ITEM(guard, 1), missing);
    if (!same_value(value.ptr(), PyTuple_GET_ITEM(guard, 2)))
      return py::reinterpret_borrow<py::object>(guard);
  }
  return py::none();
}

}  // namespace

void define_guards(py::module_& module) {
  module.def("_read_place", read_place);
  module.def("_first_changed", first_changed);
  module.def("_same_value",
             [](py::handle a, py::handle b) { return same_value(a.ptr(), b.ptr()); });
}

}  // namespace mg::python
