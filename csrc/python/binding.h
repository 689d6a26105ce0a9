#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/typing.h>

#include "autograd/engine.h"
#include "ops/ops.h"

namespace mg {
class Plan;
struct Event;
struct Job;
}  // namespace mg

// What the files of the Python module share: the Tensor type, and conversions of arguments.
namespace mg::python {

namespace py = pybind11;

template <size_t size>
struct Hint {
  constexpr Hint(const char (&given)[size]) { std::copy_n(given, size, text); }
  char text[size];
};

// Any object, unchecked, with the type that its signature shows. cmake/stub.py reads those.
template <Hint hint>
struct Typed : py::object {
  using py::object::object;
  Typed(py::object value) : py::object(std::move(value)) {}
  static bool check_(py::handle) { return true; }
};
template <Hint item>
using ListOf = py::typing::List<Typed<item>>;

// Tensor is a native type rather than a py::class_, which would make small operations several
// times slower.
struct TensorObject {
  PyObject base;
  Tensor tensor;
  PyObject* dict;
  PyObject* weak_references;
};

extern PyTypeObject* tensor_type;
// _C._callbacks, the dict in which the package puts the functions that native code calls.
inline py::handle callbacks;

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, tensor_type); }
// Functions read sizes before apply() lifts their arguments. So in a trace, a tensor that has free
// sizes is its stand-in from the start. The count spares all other code the cost of looking.
inline int free_traces = 0;
const Tensor& as_traced(const Tensor& tensor);
inline const Tensor& unwrap(PyObject* object) {
  const Tensor& tensor = reinterpret_cast<TensorObject*>(object)->tensor;
  return free_traces ? as_traced(tensor) : tensor;
}
// The tensor's one Python object, or None for a null tensor.
py::object wrap(Tensor tensor);

// A size that depends on a feed.
struct FreeDim {
  Dim dim;
};

py::object from_dim(Dim dim);
py::object from_dtype(DType dtype);
Typed<"tuple[list[Tensor | None], list[Tensor | None]]"> from_gradients(const Gradients& grads);
// Borrows from a str, without the bookkeeping of pybind11's own conversion.
std::string_view text_of(PyObject* object);
bool is_numpy_scalar(py::handle object);
// These return false for an object of another kind.
bool load_dim(py::handle object, Dim& dim);
bool load_scalar(py::handle object, Scalar& scalar);
// A tensor, a number, or a NumPy array, for which `converted` then holds a tensor.
bool load_operand(py::handle object, Operand& operand, Tensor& converted);
// An integer or a sequence of them.
bool load_dims(py::handle object, Dims& dims);

// Calls minigrad.tensor(), for lists and arrays. The result is on the host.
Tensor to_tensor(py::handle data);

PyObject* exception_type(ErrorKind kind);
// Turns the exception that is being handled into Python's error state.
void set_python_error();

// Runs the body of a slot, which reports an exception by returning `failure`.
template <class Result, class Body>
Result guarded(Result failure, const Body& body) noexcept {
  try {
    return body();
  } catch (...) {
    set_python_error();
    return failure;
  }
}

// A public function or method. See operation_type.cpp.
py::object make_operation(py::object full, py::object usual, py::tuple keywords = py::tuple(),
                          uint64_t tensors = 0, bool widen = false);

// An argument that may hold None.
struct MaybeTensors : Tensors {};

void define_errors(py::module_& module);
void define_values(py::module_& module);
void define_tensor_type(py::module_& module);
void define_operation_type(py::module_& module);
void define_overrides(py::module_& module);
void define_functions(py::module_& module);
void define_primitives(py::module_& module);
void define_arrays(py::module_& module);
void define_checksums(py::module_& module);
void define_training(py::module_& module);
void define_programs(py::module_& module);
void define_models(py::module_& module);
void define_replaying(py::module_& module);
void define_guards(py::module_& module);
void define_observing(py::module_& module);
void define_gpu(py::module_& module);
void define_host_calls(py::module_& module);
// Comes last, and leaves no way to an object of a py::class_ that holds no value.
void seal_classes(py::module_& module);

void run_without_gil(const Plan& plan, const Tensors& inputs, std::vector<Event>& events);

// The graph as plain data, and its outside tensors by value.
py::tuple describe_job(const Job& job, py::function keeps);

// The same memory with another dtype, and without a history.
Tensor view_as_dtype(const Tensor& x, DType dtype);

Tensor get_item(const Tensor& x, py::handle key);
void set_item(const Tensor& x, py::handle key, py::handle value);
py::object item(const Tensor& x, std::string_view reader);

}  // namespace mg::python

namespace pybind11::detail {

template <mg::python::Hint hint>
struct handle_type_name<mg::python::Typed<hint>> {
  static constexpr auto name = const_name(hint.text);
};

template <>
struct type_caster<mg::Tensor> {
  static constexpr auto name = const_name("Tensor");
  template <class>
  using cast_op_type = const mg::Tensor&;
  operator const mg::Tensor&() const { return *tensor; }

  bool load(handle source, bool) {
    if (mg::python::is_tensor(source.ptr())) tensor = &mg::python::unwrap(source.ptr());
    return tensor != nullptr;
  }
  static handle cast(mg::Tensor result, return_value_policy, handle) {
    return mg::python::wrap(std::move(result)).release();
  }

  const mg::Tensor* tensor = nullptr;
};

template <>
struct type_caster<mg::MaybeTensor> {
  PYBIND11_TYPE_CASTER(mg::MaybeTensor, const_name("Tensor | None"));
  bool load(handle source, bool) {
    if (mg::python::is_tensor(source.ptr())) value = {mg::python::unwrap(source.ptr())};
    return value || source.is_none();
  }
};

template <class List>
  requires std::derived_from<List, mg::Tensors>
struct type_caster<List> {
  static constexpr bool kHasGaps = std::same_as<List, mg::python::MaybeTensors>;
  PYBIND11_TYPE_CASTER(List, const_name<kHasGaps>("list[Tensor | None]", "list[Tensor]"));
  bool load(handle source, bool) {
    if (!PyList_Check(source.ptr()) && !PyTuple_Check(source.ptr())) return false;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(source.ptr()); ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(source.ptr(), i);
      const bool absent = item == Py_None && kHasGaps;
      if (!absent && !mg::python::is_tensor(item)) return false;
      value.push_back(absent ? mg::Tensor() : mg::python::unwrap(item));
    }
    return true;
  }
  static handle cast(const mg::Tensors& tensors, return_value_policy, handle) {
    list items(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      PyList_SET_ITEM(items.ptr(), i, mg::python::wrap(tensors[i]).release().ptr());
    }
    return items.release();
  }
};

template <>
struct type_caster<mg::Dim> {
  PYBIND11_TYPE_CASTER(mg::Dim, const_name("int"));
  bool load(handle source, bool) { return mg::python::load_dim(source, value); }
  static handle cast(mg::Dim dim, return_value_policy, handle) {
    return mg::python::from_dim(dim).release();
  }
};

template <>
struct type_caster<mg::Dims> {
  PYBIND11_TYPE_CASTER(mg::Dims, const_name("int | Sequence[int]"));
  bool load(handle source, bool) { return mg::python::load_dims(source, value); }
};

// Dimensions: one, several, or None for all.
template <>
struct type_caster<mg::Ints> {
  PYBIND11_TYPE_CASTER(mg::Ints, const_name("int | Sequence[int] | None"));
  bool load(handle source, bool) {
    mg::Dims dims;
    if (!source.is_none() && !mg::python::load_dims(source, dims)) return false;
    for (mg::Dim dim : dims) value.push_back(dim.value());
    return true;
  }
};

template <>
struct type_caster<mg::Pair> {
  PYBIND11_TYPE_CASTER(mg::Pair, const_name("int | Sequence[int]"));
  bool load(handle source, bool) {
    mg::Dims dims;
    if (!mg::python::load_dims(source, dims) || dims.empty() || dims.size() > 2) return false;
    value = {dims[0].value(), dims.back().value()};
    return true;
  }
};

template <>
struct type_caster<mg::Scalar> {
  PYBIND11_TYPE_CASTER(mg::Scalar, const_name("float"));
  bool load(handle source, bool) { return mg::python::load_scalar(source, value); }
};

template <>
struct type_caster<mg::Operand> {
  static constexpr auto name = const_name("Tensor | float");
  template <class>
  using cast_op_type = const mg::Operand&;
  operator const mg::Operand&() const { return operand; }

  bool load(handle source, bool) { return mg::python::load_operand(source, operand, converted); }

  mg::Operand operand = 0;
  mg::Tensor converted;
};

template <>
struct type_caster<mg::DType> {
  PYBIND11_TYPE_CASTER(mg::DType, const_name("dtype"));
  bool load(handle source, bool) {
    for (int i = 0; i < mg::kDTypeCount; ++i) {
      if (source.is(mg::python::from_dtype(value = static_cast<mg::DType>(i)))) return true;
    }
    return false;
  }
  static handle cast(mg::DType dtype, return_value_policy, handle) {
    return mg::python::from_dtype(dtype).release();
  }
};

}  // namespace pybind11::detail
