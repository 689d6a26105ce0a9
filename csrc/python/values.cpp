#include "core/context.h"
#include "python/binding.h"

// The small values that cross the binding: numbers, sizes, dtypes and devices.
namespace mg::python {
namespace {

struct DTypeObject {
  DType dtype;
};

constexpr size_t kLongestRange = 1024;  // far above any rank; a range costs its maker no memory

PyObject* dtype_objects[kDTypeCount];
PyTypeObject* free_dim_type;
PyTypeObject* live_number_type;  // minigrad/_recording/live.py

// NumPy is imported before this module.
struct NumPyTypes {
  py::handle array, floating, boolean, scalar;
} numpy;

int64_t to_int64(py::handle integer) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow) fail("an integer does not fit in 64 bits");
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

bool is_instance(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

void define_dtypes(py::module_& module) {
  py::class_<DTypeObject> type(module, "dtype", "The type of a tensor's elements.");
  type.attr("__module__") = "minigrad";
  type.def("__repr__", [](const DTypeObject& self) { return concat("minigrad.", self.dtype); });
  type.def("__reduce__", [](const DTypeObject& self) { return to_text(self.dtype); });
  type.def_property_readonly("is_floating_point",
                             [](const DTypeObject& self) { return is_floating(self.dtype); });
  type.def_property_readonly("is_complex", [](const DTypeObject&) { return false; });
  type.def_property_readonly("is_signed",
                             [](const DTypeObject& self) { return self.dtype > DType::UInt8; });
  type.def_property_readonly("itemsize",
                             [](const DTypeObject& self) { return item_size(self.dtype); });
  for (int i = 0; i < kDTypeCount; ++i) {
    const DType dtype = static_cast<DType>(i);
    dtype_objects[i] = py::cast(DTypeObject{dtype}).release().ptr();
    module.attr(to_text(dtype).c_str()) = from_dtype(dtype);
  }
  module.def(
      "result_type", [](const Operand& a, const Operand& b) { return common_dtype(mul_op, a, b); },
      py::arg("tensor1"), py::arg("tensor2"), "The dtype of arithmetic on two tensors or numbers.");
}

void define_device(py::module_& module) {
  py::class_<Device> type(module, "device", "Where a tensor lives: 'cpu', 'cuda' or 'cuda:N'.");
  type.attr("__module__") = "minigrad";
  type.def(py::init([](Typed<"str | device"> name, Typed<"int | None"> index) {
             const std::string text = py::str(name);
             return Device::parse(index.is_none() ? text
                                                  : concat(text, ":", std::string(py::str(index))));
           }),
           py::arg("type"), py::arg("index") = py::none());
  type.def("__str__", [](const Device& self) { return to_text(self); });
  type.def("__repr__", [](const Device& self) {
    return concat("device(type='", Device{self.type},
                  self.index < 0 ? "')" : concat("', index=", self.index, ")"));
  });
  type.def(
      "__eq__", [](const Device& self, const Device& other) { return self == other; },
      py::is_operator());
  type.def("__hash__",
           [](const Device& self) { return static_cast<int>(self.type) * 256 + self.index; });
  type.def("__reduce__", [](py::handle self) {
    return py::make_tuple(py::type::of(self), py::make_tuple(py::str(self)));
  });
  type.def_property_readonly("type", [](const Device& self) { return to_text(Device{self.type}); });
  type.def_property_readonly("index", [](const Device& self) {
    return Typed<"int | None">(self.index < 0 ? py::none() : from_dim(self.index));
  });
  module.def("_resolved", resolved);
}

bool is_asked_by_package() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const std::string module = py::str(frame.attr("f_globals").attr("get")("__name__"));
    if (module != "abc") return module.starts_with("minigrad.");
  }
  return true;
}

void define_free_dim(py::module_& module) {
  py::class_<FreeDim> type(module, "_FreeDim", "A size that only a run of a program knows.");
  free_dim_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  // It passes for an int, so that code takes the branch that it would in eager mode. Only the
  // package itself can tell, in an explicit program. Assigning __class__ would change the type's
  // own class.
  const py::object own_class =
      py::module_::import("builtins").attr("property")(py::cpp_function([](py::handle) {
        const bool passes = context().free_sizes || (context().recorder && !is_asked_by_package());
        return py::handle(reinterpret_cast<PyObject*>(passes ? &PyLong_Type : free_dim_type));
      }));
  PyDict_SetItemString(free_dim_type->tp_dict, "__class__", own_class.ptr());
  type.def("__repr__", [](const FreeDim& self) { return to_text(self.dim); });
  type.def("__hash__", [](const FreeDim& self) { return self.dim.bits(); });
  type.def("__index__", [](const FreeDim& self) { return self.dim.value(); });
  type.def("__bool__", [](const FreeDim& self) { return self.dim != 0; });
  type.def("__neg__", [](const FreeDim& self) { return 0 - self.dim; });

  using Function = py::object (*)(Dim, Dim);
  const auto define = [&](const std::string& name, Function function, bool reflected) {
    type.def(name.c_str(), [=](const FreeDim& self, py::handle other) {
      Dim dim;
      if (is_tensor(other.ptr()) || !load_dim(other, dim)) {
        return py::reinterpret_borrow<py::object>(Py_NotImplemented);
      }
      return reflected ? function(dim, self.dim) : function(self.dim, dim);
    });
  };
  // minigrad/_recording/live.py adds those whose result is no size.
  const std::pair<const char*, Function> arithmetic[] = {
      {"add", [](Dim a, Dim b) { return from_dim(a + b); }},
      {"sub", [](Dim a, Dim b) { return from_dim(a - b); }},
      {"mul", [](Dim a, Dim b) { return from_dim(a * b); }},
      {"floordiv", [](Dim a, Dim b) { return from_dim(floor_divide(a, b)); }},
      {"mod", [](Dim a, Dim b) { return from_dim(a - floor_divide(a, b) * b); }}};
  for (const auto& [name, function] : arithmetic) {
    define(concat("__", name, "__"), function, false);
    define(concat("__r", name, "__"), function, true);
  }
  const Function less = [](Dim a, Dim b) { return py::cast(a < b); };
  const Function at_most = [](Dim a, Dim b) { return py::cast(a <= b); };
  define("__eq__", [](Dim a, Dim b) { return py::cast(a == b); }, false);
  define("__lt__", less, false);
  define("__gt__", less, true);
  define("__le__", at_most, false);
  define("__ge__", at_most, true);
}

}  // namespace

py::object from_dim(Dim dim) {
  return dim.is_free() ? py::cast(FreeDim{dim}) : py::int_(dim.bits());
}

py::object from_dtype(DType dtype) {
  return py::reinterpret_borrow<py::object>(dtype_objects[static_cast<int>(dtype)]);
}

bool is_numpy_scalar(py::handle object) { return is_instance(object, numpy.scalar); }

bool load_dim(py::handle object, Dim& dim) {
  if (Py_TYPE(object.ptr()) == free_dim_type) {
    dim = object.cast<FreeDim>().dim;
    return true;
  }
  if (!PyIndex_Check(object.ptr())) return false;
  dim = to_int64(object);
  return true;
}

bool load_dims(py::handle object, Dims& dims) {
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) {
    if (!PyRange_Check(object.ptr())) return load_dim(object, dims.emplace_back());
  }
  if (PyRange_Check(object.ptr()) && py::len(object) > kLongestRange) {
    fail("expected sizes or dimensions, got a range of ", py::len(object), " numbers");
  }
  for (py::handle item : object) {
    if (!load_dim(item, dims.emplace_back())) return false;
  }
  return true;
}

bool load_scalar(py::handle object, Scalar& scalar) {
  PyObject* const raw = object.ptr();
  if (PyFloat_Check(raw) || is_instance(object, numpy.floating)) {
    scalar = PyFloat_AsDouble(raw);
  } else if (PyBool_Check(raw) || is_instance(object, numpy.boolean)) {
    scalar = PyObject_IsTrue(raw) == 1;
  } else if (Py_TYPE(raw) == free_dim_type) {
    scalar = object.cast<FreeDim>().dim;
  } else if (Py_TYPE(raw) == live_number_type) {
    return load_scalar(object.attr("_pinned")(), scalar);
  } else if (is_tensor(raw)) {
    return load_scalar(item(unwrap(raw), "passing a tensor as a number"), scalar);
  } else if (PyIndex_Check(raw) && !is_instance(object, numpy.array)) {
    scalar = to_int64(object);
  } else {
    return false;
  }
  return true;
}

bool load_operand(py::handle object, Operand& operand, Tensor& converted) {
  if (is_tensor(object.ptr())) {
    operand = unwrap(object.ptr());
  } else if (is_instance(object, numpy.array)) {
    operand = converted = to_tensor(object);
  } else if (Py_TYPE(object.ptr()) == live_number_type) {
    const py::object variable = object.attr("_variable")();
    if (variable.is_none()) return load_scalar(object, operand.number);
    operand = converted = unwrap(variable.ptr());
    operand.is_number = true;
  } else {
    return load_scalar(object, operand.number);
  }
  return true;
}

Tensor to_tensor(py::handle data) {
  if (py::hasattr(data, "mask") &&
      py::module_::import("numpy.ma").attr("is_masked")(data).cast<bool>())
    fail<ErrorKind::Type>("a tensor cannot have masked elements; use the array's filled()");
  return unwrap(py::module_::import("minigrad").attr("tensor")(data, py::none(), "cpu").ptr());
}

void define_values(py::module_& module) {
  const py::module_ np = py::module_::import("numpy");
  numpy = {np.attr("ndarray").ptr(), np.attr("floating").ptr(), np.attr("bool_").ptr(),
           np.attr("generic").ptr()};
  define_dtypes(module);
  define_device(module);
  define_free_dim(module);
  module.def("_set_live_number_type", [](py::type type) {
    live_number_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  });
}

}  // namespace mg::python
