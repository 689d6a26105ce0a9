#include <Python.h>
#include <structmember.h>

#include "autograd/engine.h"
#include "core/free_sizes.h"
#include "ops/autocast.h"
#include "program/builder.h"
#include "python/binding.h"
#include "python/overrides.h"
#include "python/tape_access.h"

// The Tensor type: its lifetime, operators and attributes. Its methods come from functions.cpp and
// from minigrad/_tensor/__init__.py.
namespace mg::python {

PyTypeObject* tensor_type;

namespace {

PyTypeObject* size_type;

TensorObject* as_object(PyObject* self) { return reinterpret_cast<TensorObject*>(self); }

// A plain tensor can be part of a cycle only through its dict, so until it has one the garbage
// collector does not track it.
py::object make_object(PyTypeObject* type, Tensor tensor) {
  PyObject* const self = type == tensor_type
                             ? reinterpret_cast<PyObject*>(PyObject_GC_New(TensorObject, type))
                             : type->tp_alloc(type, 0);
  if (!self) throw py::error_already_set();
  tensor->python_object = self;
  new (&as_object(self)->tensor) Tensor(std::move(tensor));
  as_object(self)->dict = as_object(self)->weak_references = nullptr;
  return py::reinterpret_steal<py::object>(self);
}

PyTypeObject* tensor_class(py::handle given) {
  auto* const type = reinterpret_cast<PyTypeObject*>(given.ptr());
  if (!PyType_Check(given.ptr()) || !PyType_IsSubtype(type, tensor_type))
    fail<ErrorKind::Type>("expected a subclass of Tensor");
  return type;
}

void destroy(PyObject* self) {
  TensorObject& object = *as_object(self);
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (object.tensor->python_object == self) object.tensor->python_object = nullptr;
  if (object.weak_references) PyObject_ClearWeakRefs(self);
  Py_CLEAR(object.dict);
  object.tensor.~Tensor();
  type->tp_free(self);
  Py_DECREF(type);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(as_object(self)->dict);
  Py_VISIT(Py_TYPE(self));
  return visit_hooks(unwrap(self), visit, arg);
}

int set_attribute(PyObject* self, PyObject* name, PyObject* value) {
  const int status = PyObject_GenericSetAttr(self, name, value);
  if (as_object(self)->dict && !PyObject_GC_IsTracked(self)) PyObject_GC_Track(self);
  return status;
}

template <class Body>
PyObject* slot(const Body& body) noexcept {
  return guarded<PyObject*>(nullptr, [&] { return py::object(body()).release().ptr(); });
}

// Native, because only then does Python refuse object.__new__(Tensor), which would hold no tensor.
PyObject* construct(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  return slot([&] {
    const py::dict options = keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
    return callbacks["construct"](py::handle(reinterpret_cast<PyObject*>(type)), *py::handle(args),
                                  **options);
  });
}

// ---- Operators ----

template <class Function>
PyObject* with_operands(PyObject* left, PyObject* right, const Function& function) {
  return slot([&] {
    Operand a = 0, b = 0;
    Tensor converted;
    if (load_operand(left, a, converted) && load_operand(right, b, converted))
      return wrap(function(a, b));
    return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  });
}

template <Primitive& op>
PyObject* binary_slot(PyObject* left, PyObject* right) {
  return with_operands(left, right,
                       [](const Operand& a, const Operand& b) { return binary(op, a, b); });
}

template <Primitive& op>
PyObject* in_place_slot(PyObject* self, PyObject* other) {
  if (const std::array args = {self, other}; has_override(args)) [[unlikely]]
    return call_override(concat(op.name, "_"), args);
  return with_operands(self, other, [](const Operand& target, const Operand& b) {
    in_place(op, *target.tensor, b);
    return *target.tensor;
  });
}

template <Primitive& op>
PyObject* unary_slot(PyObject* self) {
  return slot([&] { return wrap(unary(op, unwrap(self))); });
}

// Autocast on a GPU computes `a ** b` and `number / tensor` in float32.
Operand for_autocast(const Operand& x, Tensor& wide) {
  if (!x.tensor || !is_half((*x.tensor)->dtype) || !context().autocast[int(DeviceType::CUDA)] ||
      (devices_known() && (*x.tensor)->device().is_host())) {
    return x;
  }
  return wide = cast(*x.tensor, DType::Float32);
}

PyObject* power(PyObject* base, PyObject* exponent, PyObject* modulus) {
  if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  return with_operands(base, exponent, [](const Operand& a, const Operand& b) {
    Tensor wide[2];
    return pow(for_autocast(a, wide[0]), for_autocast(b, wide[1]));
  });
}

PyObject* divide(PyObject* left, PyObject* right) {
  return with_operands(left, right, [](const Operand& a, const Operand& b) {
    Tensor wide;
    return binary(div_op, a, a.tensor && !a.is_number ? b : for_autocast(b, wide));
  });
}

PyObject* power_in_place(PyObject* self, PyObject* exponent, PyObject*) {
  return in_place_slot<pow_op>(self, exponent);
}

PyObject* matrix_product(PyObject* a, PyObject* b) {
  if (!is_tensor(a) || !is_tensor(b)) Py_RETURN_NOTIMPLEMENTED;
  if (is_autocasting()) [[unlikely]]
    return PyObject_CallMethod(reinterpret_cast<PyObject*>(tensor_type), "matmul", "OO", a, b);
  return slot([&] { return wrap(matmul(unwrap(a), unwrap(b))); });
}

PyObject* compare(PyObject* self, PyObject* other, int relation) {
  if (relation == Py_GT || relation == Py_GE)
    return compare(other, self, relation == Py_GT ? Py_LT : Py_LE);
  const Op& op = relation == Py_LT   ? lt_op
                 : relation == Py_LE ? le_op
                 : relation == Py_EQ ? eq_op
                                     : ne_op;
  return with_operands(self, other,
                       [&](const Operand& a, const Operand& b) { return binary(op, a, b); });
}

int truth(PyObject* self) {
  return guarded(
      -1, [&] { return PyObject_IsTrue(item(unwrap(self), "bool(), as in `if tensor:`,").ptr()); });
}

py::object number_of(PyObject* self, const char* reader) {
  const Tensor& x = unwrap(self);
  if (known_different(x->numel(), 1)) {
    fail<ErrorKind::Value>(reader, " needs a tensor of one element, got shape ", x->shape);
  }
  return item(x, reader);
}

PyObject* to_float(PyObject* self) {
  return slot([&] { return py::float_(number_of(self, "float()")); });
}

PyObject* to_int(PyObject* self) {
  return guarded<PyObject*>(nullptr, [&] { return PyNumber_Long(number_of(self, "int()").ptr()); });
}

PyObject* to_index(PyObject* self) {
  return guarded<PyObject*>(nullptr, [&] {
    const Tensor& x = unwrap(self);
    if (is_floating(x->dtype) || known_different(x->numel(), 1)) {
      fail<ErrorKind::Type>("only an integer tensor of one element can serve as an integer, got ",
                            x);
    }
    return PyNumber_Long(item(x, "using a tensor as an integer").ptr());
  });
}

// A trace has to notice a tensor whose shape or flags are all that the code looks at.
Tensor observed(PyObject* self) {
  const Tensor& x = unwrap(self);
  return !x->recorder && devices_known() ? lifted(x) : x;
}

Py_ssize_t length(PyObject* self) {
  return guarded<Py_ssize_t>(-1, [&] {
    const Tensor x = observed(self);
    if (x->rank() == 0) fail<ErrorKind::Type>("len() of a 0-d tensor");
    return x->shape[0].value();
  });
}

PyObject* subscript(PyObject* self, PyObject* key) {
  if (const std::array args = {self, key}; has_override(args)) [[unlikely]]
    return call_override("__getitem__", args);
  return slot([&] { return wrap(get_item(unwrap(self), key)); });
}

int assign_subscript(PyObject* self, PyObject* key, PyObject* value) {
  return guarded(-1, [&] {
    if (!value) fail<ErrorKind::Type>("elements of a tensor cannot be deleted");
    if (const std::array args = {self, key, value}; has_override(args)) [[unlikely]]
      return py::reinterpret_steal<py::object>(call_override("__setitem__", args)) ? 0 : -1;
    set_item(unwrap(self), key, value);
    return 0;
  });
}

// ---- Attributes ----

py::object shape_of(const Tensor& x) {
  auto size = py::reinterpret_steal<py::object>(size_type->tp_alloc(size_type, x->rank()));
  if (!size) throw py::error_already_set();
  for (int d = 0; d < x->rank(); ++d)
    PyTuple_SET_ITEM(size.ptr(), d, from_dim(x->shape[d]).release().ptr());
  return size;
}

py::object read_grad(const Tensor& x) {
  const Gradient grad = grad_of(x);
  if (grad.present) {
    fail<ErrorKind::Trace>(
        "whether this .grad is None depends on the branch that cond() or while_loop() takes, or "
        "on another rank. Leave it to the optimizer and to clip_grad_norm_()");
  }
  return wrap(grad.value);
}

const Tensor& tensor_argument(const char* attribute, py::handle value) {
  if (!is_tensor(value.ptr())) {
    fail<ErrorKind::Type>(attribute, ": expected a tensor, got ", Py_TYPE(value.ptr())->tp_name);
  }
  return unwrap(value.ptr());
}

void write_grad(const Tensor& x, py::handle value) {
  set_grad(x, {value.is_none() ? Tensor() : tensor_argument("grad", value)});
}

// `x.data = y` makes x a handle to y's elements. It is also the last step of `x.data += 1`.
void write_data(const Tensor& x, py::handle value) {
  const Tensor& data = tensor_argument("data", value);
  if (context().recorder || x->recorder || data->recorder) {
    const Tensor proxy = lifted(x);
    const auto* builder = dynamic_cast<const Builder*>(context().recorder);
    if (builder && data->silent && proxy->storage == data->storage &&
        (strides_known() ? proxy->same_elements(*data) : builder->is_detached(data, proxy))) {
      return;
    }
    fail<ErrorKind::Trace>("a program cannot give a tensor other memory; use x.data.copy_(value)");
  }
  if (requires_grad(x) && !is_floating(data->dtype)) {
    fail("data: a tensor that requires a gradient cannot hold ", data->dtype);
  }
  if (x->storage == data->storage && x->dtype == data->dtype && x->same_elements(*data)) return;
  if (x->storage->on_write) {
    if (!known_equal(x->shape, data->shape)) fail("data: a computed ", x, " cannot become ", data);
    return void(copy_(detach(x, true), detach(data)));
  }
  data->storage->on_write = {};
  // Gradient rules trust that a gradient has the shape and dtype of the result that it is for.
  if (edge_of(x).node && (x->dtype != data->dtype || !known_equal(x->shape, data->shape))) {
    fail("data: a ", x, " tensor that has a history cannot become ", data);
  }
  static_cast<Layout&>(*x) = *data;
  x->dtype = data->dtype;
  x->storage = data->storage;
  if (x->base != data->base) x->base = {};  // after unsqueeze_(), a view is still one
}

template <py::object (*read)(const Tensor&)>
PyObject* getter(PyObject* self, void*) {
  return slot([&] { return read(observed(self)); });
}

template <void (*write)(const Tensor&, py::handle)>
int setter(PyObject* self, PyObject* value, void*) {
  return guarded(-1, [&] {
    write(unwrap(self), value ? value : Py_None);
    return 0;
  });
}

py::object dtype_of(const Tensor& x) { return from_dtype(x->dtype); }
py::object device_of(const Tensor& x) { return py::cast(x->device()); }
py::object rank_of(const Tensor& x) { return py::int_(x->rank()); }
py::object read_data(const Tensor& x) { return wrap(detach(x, true)); }
py::object read_requires_grad(const Tensor& x) { return py::bool_(requires_grad(x)); }
py::object is_leaf(const Tensor& x) { return py::bool_(!edge_of(x).node && !x->foreign); }
void write_requires_grad(const Tensor& x, py::handle value) {
  if (!PyBool_Check(value.ptr())) fail("requires_grad: expected True or False");
  requires_grad_(x, value.ptr() == Py_True);
}

PyGetSetDef attributes[] = {
    {"shape", getter<shape_of>, nullptr, "The size of each dimension.", nullptr},
    {"dtype", getter<dtype_of>, nullptr, "The type of the elements.", nullptr},
    {"device", getter<device_of>, nullptr, "Where the elements live.", nullptr},
    {"ndim", getter<rank_of>, nullptr, "The number of dimensions.", nullptr},
    {"is_leaf", getter<is_leaf>, nullptr, "Whether the tensor has no history.", nullptr},
    {"requires_grad", getter<read_requires_grad>, setter<write_requires_grad>,
     "Whether backward() computes a gradient for the tensor.", nullptr},
    {"grad", getter<read_grad>, setter<write_grad>,
     "The gradient that backward() has added up, or None.", nullptr},
    {"data", getter<read_data>, setter<write_data>, "The same elements, unseen by autograd.",
     nullptr},
    {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
    {}};

PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(TensorObject, dict), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(TensorObject, weak_references), READONLY, nullptr},
    {}};

template <class Function>
PyType_Slot entry(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

// The reverse of as_traced().
Tensor as_given(const Tensor& proxy) {
  if (const FreeSizes* sizes = context().free_sizes) {
    for (const auto& [outside, stand_in] : sizes->stand_ins) {
      if (stand_in == proxy) return outside;
    }
  }
  return proxy;
}

PyTypeObject* make_tensor_type() {
  PyType_Slot slots[] = {
      entry(Py_tp_doc, const_cast<char*>("A strided array that can record how it was computed.")),
      entry(Py_tp_new, construct),
      entry(Py_tp_dealloc, destroy),
      entry(Py_tp_traverse, traverse),
      entry(Py_tp_setattro, set_attribute),
      entry(Py_tp_getset, attributes),
      entry(Py_tp_members, members),
      entry(Py_tp_hash, PyBaseObject_Type.tp_hash),
      entry(Py_tp_richcompare, compare),
      entry(Py_nb_add, binary_slot<add_op>),
      entry(Py_nb_subtract, binary_slot<sub_op>),
      entry(Py_nb_multiply, binary_slot<mul_op>),
      entry(Py_nb_true_divide, divide),
      entry(Py_nb_floor_divide, binary_slot<floor_divide_op>),
      entry(Py_nb_remainder, binary_slot<remainder_op>),
      entry(Py_nb_and, binary_slot<bitwise_and_op>),
      entry(Py_nb_or, binary_slot<bitwise_or_op>),
      entry(Py_nb_xor, binary_slot<bitwise_xor_op>),
      entry(Py_nb_power, power),
      entry(Py_nb_matrix_multiply, matrix_product),
      entry(Py_nb_inplace_add, in_place_slot<add_op>),
      entry(Py_nb_inplace_subtract, in_place_slot<sub_op>),
      entry(Py_nb_inplace_multiply, in_place_slot<mul_op>),
      entry(Py_nb_inplace_true_divide, in_place_slot<div_op>),
      entry(Py_nb_inplace_floor_divide, in_place_slot<floor_divide_op>),
      entry(Py_nb_inplace_remainder, in_place_slot<remainder_op>),
      entry(Py_nb_inplace_and, in_place_slot<bitwise_and_op>),
      entry(Py_nb_inplace_or, in_place_slot<bitwise_or_op>),
      entry(Py_nb_inplace_xor, in_place_slot<bitwise_xor_op>),
      entry(Py_nb_inplace_power, power_in_place),
      entry(Py_nb_negative, unary_slot<neg_op>),
      entry(Py_nb_absolute, unary_slot<abs_op>),
      entry(Py_nb_bool, truth),
      entry(Py_nb_float, to_float),
      entry(Py_nb_int, to_int),
      entry(Py_nb_index, to_index),
      entry(Py_mp_length, length),
      entry(Py_mp_subscript, subscript),
      entry(Py_mp_ass_subscript, assign_subscript),
      {}};
  PyType_Spec spec = {"minigrad.Tensor", sizeof(TensorObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  PyObject* const type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  return reinterpret_cast<PyTypeObject*>(type);
}

// Native, since `x.shape[0]` is hot. The other methods of Size are in minigrad/_tensor/__init__.py.
PyObject* size_subscript(PyObject* self, PyObject* key) {
  PyObject* const part = PyTuple_Type.tp_as_mapping->mp_subscript(self, key);
  if (!part || !PySlice_Check(key)) return part;
  PyObject* const size = size_type->tp_alloc(size_type, PyTuple_GET_SIZE(part));
  for (Py_ssize_t d = 0; size && d < PyTuple_GET_SIZE(part); ++d)
    PyTuple_SET_ITEM(size, d, Py_NewRef(PyTuple_GET_ITEM(part, d)));
  Py_DECREF(part);
  return size;
}

PyTypeObject* make_size_type() {
  PyType_Slot slots[] = {entry(Py_tp_doc, const_cast<char*>("The shape of a tensor.")),
                         entry(Py_tp_base, &PyTuple_Type),
                         entry(Py_mp_subscript, size_subscript),
                         {}};
  PyType_Spec spec = {"minigrad.Size", 0, 0, Py_TPFLAGS_DEFAULT, slots};
  PyObject* const type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

const Tensor& as_traced(const Tensor& tensor) {
  const FreeSizes* sizes = context().free_sizes;
  if (!sizes || !context().recorder) return tensor;
  for (const auto& [outside, stand_in] : sizes->stand_ins) {
    if (outside == tensor) return stand_in;
  }
  return tensor;
}

py::object wrap(Tensor tensor) {
  if (!tensor) return py::none();
  if (free_traces && tensor->recorder) [[unlikely]]
    tensor = as_given(tensor);
  PyObject* const existing = static_cast<PyObject*>(tensor->python_object);
  if (existing && Py_REFCNT(existing) > 0) return py::reinterpret_borrow<py::object>(existing);
  return make_object(tensor_type, std::move(tensor));
}

void define_tensor_type(py::module_& module) {
  tensor_type = make_tensor_type();
  module.attr("Tensor") = py::handle(reinterpret_cast<PyObject*>(tensor_type));

  size_type = make_size_type();
  module.attr("Size") = py::handle(reinterpret_cast<PyObject*>(size_type));

  // A new leaf of this class over the same elements.
  module.def("_subclass", [](Typed<"type[_T]"> type, const Tensor& data) {
    PyTypeObject* const subclass = tensor_class(type);
    Tensor leaf = alias(data);
    leaf->silent = false;
    leaf->storage->on_write = {};
    return Typed<"_T">(make_object(subclass, std::move(leaf)));
  });
  // A view of this class, which has the history.
  module.def("_as_subclass", [](Typed<"type[_T]"> type, const Tensor& x) {
    return Typed<"_T">(make_object(tensor_class(type), expand(x, x->shape)));
  });
}

}  // namespace mg::python
