#include "python/guards.h"

#include <bit>
#include <cstring>

namespace mg::python {
namespace {

py::object borrowed(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

py::object stolen(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// For NumPy's arrays and scalars.
bool same_bytes(PyObject* a, PyObject* b) {
  const py::buffer_info x = py::reinterpret_borrow<py::buffer>(a).request(),
                        y = py::reinterpret_borrow<py::buffer>(b).request();
  if (x.format != y.format || x.shape != y.shape) return false;
  if (!PyBuffer_IsContiguous(x.view(), 'C') || !PyBuffer_IsContiguous(y.view(), 'C'))
    return stolen(PyBytes_FromObject(a)).equal(stolen(PyBytes_FromObject(b)));
  return x.size == 0 || std::memcmp(x.ptr, y.ptr, x.size * x.itemsize) == 0;
}

// The same object, or an equal one of the same type that cannot change.
bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a))
    return py::handle(a).equal(py::handle(b));
  if (PyTuple_Check(a)) {
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      if (!same_value(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
    }
    return true;
  }
  if (is_numpy_scalar(a)) return same_bytes(a, b);
  const bool is_plain =
      PyComplex_CheckExact(a) || PyRange_Check(a) || PySlice_Check(a) || py::isinstance<Device>(a);
  return is_plain && py::repr(a).equal(py::repr(b));
}

// The built-in class that holds the items of a container, whatever a subclass overrides.
PyTypeObject* built_in_base(PyObject* container) {
  PyTypeObject* type = Py_TYPE(container);
  while (!PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) type = type->tp_base;
  return type;
}

// Null if the place is empty.
py::object read(PyObject* holder, Way access, PyObject* key) {
  switch (access) {
    case kItem: {
      if (PyDict_Check(holder)) {
        PyObject* const item = PyDict_GetItemWithError(holder, key);
        return !item && PyErr_Occurred() ? stolen(item) : borrowed(item);
      }
      const Py_ssize_t size = Py_SIZE(holder), given = PyLong_AsSsize_t(key);
      const Py_ssize_t index = given < 0 ? given + size : given;
      if (index < 0 || index >= size) return {};
      return borrowed(PyList_Check(holder) ? PyList_GET_ITEM(holder, index)
                                           : PyTuple_GET_ITEM(holder, index));
    }
    case kLength:
      return py::int_(PyDict_Check(holder)
                          ? PyDict_GET_SIZE(holder)
                          : built_in_base(holder)->tp_as_sequence->sq_length(holder));
    case kItems:
      return stolen(PySequence_Tuple(stolen(built_in_base(holder)->tp_iter(holder)).ptr()));
    case kCell:
      return borrowed(PyCell_GET(holder));
    case kAttribute: {
      // Its last argument spares the making of an AttributeError.
      PyObject* const value = _PyObject_GenericGetAttrWithDict(holder, key, nullptr, 1);
      return value || PyErr_Occurred() ? stolen(value) : py::object();
    }
    case kInherited:
      return borrowed(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(holder), key));
    default:
      return borrowed(holder);
  }
}

// Whether a dict has just these keys, in this order, without making a tuple of them.
bool has_keys(PyObject* dict, PyObject* keys) {
  if (PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return false;
  PyObject* key;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, nullptr); ++i) {
    if (!same_value(key, PyTuple_GET_ITEM(keys, i))) return false;
  }
  return true;
}

// For the optimizers: the first (dict or list, key, expected) that does not hold, or None. A key of
// Ellipsis asks for the length.
py::object first_changed(const py::list& guards, py::handle missing) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(guards.ptr()); ++i) {
    PyObject* const guard = PyList_GET_ITEM(guards.ptr(), i);
    PyObject* const key = PyTuple_GET_ITEM(guard, 1);
    const py::object value =
        read(PyTuple_GET_ITEM(guard, 0), key == Py_Ellipsis ? kLength : kItem, key);
    if (!same_value(value ? value.ptr() : missing.ptr(), PyTuple_GET_ITEM(guard, 2)))
      return borrowed(guard);
  }
  return py::none();
}

}  // namespace

Guards::Guards(const py::list& steps, const py::list& wanted, py::object missing)
    : owner_(steps), missing_(std::move(missing)) {
  for (py::handle item : steps) {
    const py::tuple parts = borrowed(item);
    const Step& step = steps_.emplace_back(Step{parts[0].cast<int>(), Way(parts[1].cast<int>()),
                                                Check(parts[3].cast<int>()), parts[2].ptr(),
                                                parts[4].ptr(), Py_TYPE(parts[4].ptr())});
    if (step.check == kIdentical) fixed_.push_back(step.expected);
  }
  std::ranges::sort(fixed_);
  for (py::handle index : wanted) wanted_.push_back(index.cast<int>());
}

py::object Guards::match(py::handle args, py::handle kwargs) const {
  SmallVector<PyObject*, 256> values;
  SmallVector<py::object, 64> owners;  // of the values that this object does not hold itself
  SmallVector<std::pair<PyObject*, int>, 64> varying;
  values.reserve(steps_.size());
  for (const Step& step : steps_) {
    const int index = static_cast<int>(values.size());
    if (step.access == kConstant && Py_TYPE(step.expected) != step.type) return py::int_(index);
    if (step.access == kConstant || step.access == kArguments) {
      values.push_back(step.access == kConstant ? step.expected
                                                : (step.holder ? kwargs : args).ptr());
      continue;
    }
    PyObject* const holder = values[step.holder];
    if (step.access == kItems && step.check == kEqual && built_in_base(holder) == &PyDict_Type) {
      if (!has_keys(holder, step.expected)) return py::int_(index);
      values.push_back(step.expected);
      continue;
    }
    // Python gives a class a new version whenever it or a base changes.
    const auto* const cls =
        step.access == kInherited ? reinterpret_cast<PyTypeObject*>(holder) : nullptr;
    if (cls && step.version && cls->tp_version_tag == step.version &&
        Py_TYPE(step.expected) == step.type) {
      values.push_back(step.expected);
      continue;
    }
    py::object value = read(holder, step.access, step.key);
    PyObject* const found = value ? value.ptr() : missing_.ptr();
    if (!passes(step, found, values)) return py::int_(index);
    if (cls && found == step.expected && step.check <= kIdentical)
      step.version = cls->tp_version_tag;
    if (step.check == kType && !PyTuple_Check(found)) {
      if (std::ranges::binary_search(fixed_, found)) return py::int_(index);
      varying.push_back({found, index});
    }
    values.push_back(step.check == kEqual ? step.expected : found);
    if (step.check == kType) owners.push_back(std::move(value));
  }
  std::ranges::sort(varying);
  const auto twice = std::ranges::adjacent_find(varying, {}, &std::pair<PyObject*, int>::first);
  if (twice != varying.end()) return py::int_(twice[1].second);
  py::list found(wanted_.size());
  for (size_t i = 0; i < wanted_.size(); ++i)
    PyList_SET_ITEM(found.ptr(), i, Py_NewRef(values[wanted_[i]]));
  return found;
}

bool Guards::passes(const Step& step, PyObject* found, std::span<PyObject* const> values) const {
  switch (step.check) {
    case kEqual:
      return found == step.expected || same_value(found, step.expected);
    case kIdentical:
      return found == step.expected && Py_TYPE(found) == step.type;
    case kType:
      return reinterpret_cast<PyObject*>(Py_TYPE(found)) == step.expected;
    case kSameAs:
      return found == values[PyLong_AsSsize_t(step.expected)];
    case kPresent:
      return (found != missing_.ptr()) == (step.expected == Py_True);
    default:
      return same_bytes(found, step.expected);
  }
}

void Guards::make_collectable(PyHeapTypeObject* heap) {
  heap->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder().holder_constructed())
      Py_VISIT(py::handle(self).cast<const Guards&>().owner_.ptr());
    return 0;
  };
}

void define_guards(py::module_& module) {
  py::class_<Guards>(module, "_Guards", py::custom_type_setup(Guards::make_collectable))
      .def(py::init<const py::list&, const py::list&, py::object>())
      .def("match", &Guards::match);
  module.def("_read_place", [](py::handle holder, int access, py::handle key, py::object missing) {
    const py::object value = read(holder.ptr(), Way(access), key.ptr());
    return value ? value : missing;
  });
  module.def("_first_changed", first_changed);
  module.def("_same_value",
             [](py::handle a, py::handle b) { return same_value(a.ptr(), b.ptr()); });
}

}  // namespace mg::python
