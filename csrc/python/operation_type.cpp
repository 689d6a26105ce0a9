#include <Python.h>
#include <structmember.h>

#include "ops/autocast.h"
#include "python/binding.h"
#include "python/overrides.h"

// The type of the public functions and methods. It passes a usual call straight on, and sends any
// other to call_in_full() in minigrad/_ops/definition.py, so that rare options cost nothing unused.
namespace mg::python {
namespace {

struct OperationObject {
  PyObject base;
  vectorcallfunc call;
  PyObject* full;      // takes every call
  PyObject* usual;     // takes those that have none of the `keywords`
  PyObject* keywords;  // a set
  uint64_t tensors;    // a bit for each position that must hold a tensor
  bool widen;          // whether 16-bit floats are unusual
  PyObject* dict;
};

PyTypeObject* operation_type;
PyObject* autocast_rules;  // by name, from minigrad/amp/_lists.py; null until that is imported

PyObject* call_under_autocast(PyObject* object, PyObject* const* args, size_t flags,
                              PyObject* names);

OperationObject& as_operation(PyObject* self) { return *reinterpret_cast<OperationObject*>(self); }

bool is_usual(const OperationObject& self, PyObject* const* args, size_t count, PyObject* names) {
  const size_t named = names ? PyTuple_GET_SIZE(names) : 0;
  for (size_t i = 0; i < named; ++i) {
    if (PySet_Contains(self.keywords, PyTuple_GET_ITEM(names, i))) return false;
  }
  for (size_t i = 0; (self.tensors || self.widen) && i < count + named; ++i) {
    const bool required = i < count && i < 64 && self.tensors >> i & 1;
    if (is_tensor(args[i]) ? self.widen && is_half(unwrap(args[i])->dtype) : required) return false;
  }
  return true;
}

PyObject* call_operation(PyObject* object, PyObject* const* args, size_t flags, PyObject* names) {
  const size_t count = PyVectorcall_NARGS(flags);
  if (has_override({args, count + (names ? PyTuple_GET_SIZE(names) : 0)})) [[unlikely]]
    return call_override(object, args, count, names);
  if (autocast_rules && is_autocasting()) [[unlikely]]
    return call_under_autocast(object, args, flags, names);
  const OperationObject& self = as_operation(object);
  if (is_usual(self, args, count, names))
    return PyObject_Vectorcall(self.usual, args, flags, names);
  return guarded<PyObject*>(nullptr, [&] {
    const py::object in_full = callbacks["call_in_full"];
    std::vector<PyObject*> all = {self.full, self.widen ? Py_True : Py_False};
    all.insert(all.end(), args, args + count + (names ? PyTuple_GET_SIZE(names) : 0));
    return PyObject_Vectorcall(in_full.ptr(), all.data(), count + 2, names);
  });
}

PyObject* bind_operation(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyObject* operation_name(PyObject* self, PyObject* = nullptr) {
  return PyObject_GetAttrString(self, "__name__");
}

// A function's rule casts the arguments. What the function is composed of is not cast again.
PyObject* call_under_autocast(PyObject* object, PyObject* const* args, size_t flags,
                              PyObject* names) {
  return guarded<PyObject*>(nullptr, [&] {
    const auto [cpu, cuda] = context().autocast;
    const WithoutAutocast off;
    PyObject* const rule =
        PyDict_GetItem(autocast_rules, py::handle(object).attr("__name__").ptr());
    if (!rule) return call_operation(object, args, flags, names);
    const auto shown = [](std::optional<DType> d) { return d ? from_dtype(*d) : py::none(); };
    const py::tuple dtypes = py::make_tuple(shown(cpu), shown(cuda));
    const size_t count = PyVectorcall_NARGS(flags);
    std::vector<PyObject*> all = {object, dtypes.ptr()};
    all.insert(all.end(), args, args + count + (names ? PyTuple_GET_SIZE(names) : 0));
    return PyObject_Vectorcall(rule, all.data(), count + 2, names);
  });
}

PyObject* describe_operation(PyObject* self) {
  const auto name = py::reinterpret_steal<py::object>(operation_name(self));
  return name ? PyUnicode_FromFormat("<minigrad function %S>", name.ptr()) : nullptr;
}

}  // namespace

// Operations are made at import and never freed.
py::object make_operation(py::object full, py::object usual, py::tuple keywords, uint64_t tensors,
                          bool widen) {
  auto object = py::reinterpret_steal<py::object>(PyType_GenericAlloc(operation_type, 0));
  if (!object) throw py::error_already_set();
  py::set unusual(keywords);
  for (const char* keyword : {"out", "axis", "keepdims"}) unusual.add(keyword);
  OperationObject& self = as_operation(object.ptr());
  self = {self.base,
          call_operation,
          full.inc_ref().ptr(),
          usual.inc_ref().ptr(),
          unusual.release().ptr(),
          tensors,
          widen,
          nullptr};
  for (const char* name : {"__name__", "__doc__", "__module__"})
    object.attr(name) = full.attr(name);
  return object;
}

void define_operation_type(py::module_& module) {
  static PyMemberDef offsets[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(OperationObject, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(OperationObject, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef dict[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
                               {}};
  static PyMethodDef methods[] = {{"__reduce__", operation_name, METH_NOARGS, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_operation)},
                         {Py_tp_repr, reinterpret_cast<void*>(describe_operation)},
                         {Py_tp_members, offsets},
                         {Py_tp_getset, dict},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec = {"minigrad._C.function", sizeof(OperationObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                          Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      slots};
  operation_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!operation_type) throw py::error_already_set();
  module.def("_Operation", make_operation);
  module.def("_set_autocast_rules", [](py::dict rules) { autocast_rules = rules.release().ptr(); });
  module.def("_cast_argument", cast_argument);
  module.def("_autocast", [](bool cuda) {
    return std::pair(context().autocast[cuda].has_value(), autocast_dtypes[cuda]);
  });
  module.def("_set_autocast", [](bool cuda, std::pair<bool, DType> setting) {
    const auto [enabled, dtype] = setting;
    const auto before =
        std::exchange(context().autocast[cuda], enabled ? std::optional(dtype) : std::nullopt);
    if (!is_autocasting()) forget_casts();
    return std::pair(before.has_value(), std::exchange(autocast_dtypes[cuda], dtype));
  });
}

}  // namespace mg::python
