#include "core/recorder.h"
#include "python/binding.h"

// Values in and out: Python numbers, and arrays through the buffer protocol.
namespace mg::python {
namespace {

// The caller has checked the array's dtype.
Tensor share_array(py::handle array, DType dtype) {
  auto buffer = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array.ptr(), buffer.get(), PyBUF_STRIDES) != 0)
    throw py::error_already_set();
  const Py_buffer& info = *buffer;
  // The last reference may go away in a plan, which runs without the GIL.
  const std::shared_ptr<Py_buffer> owner(buffer.release(), [](Py_buffer* held) {
    if (Py_IsInitialized()) {
      const PyGILState_STATE state = PyGILState_Ensure();
      PyBuffer_Release(held);
      PyGILState_Release(state);
    }
    delete held;
  });

  const int64_t size = item_size(dtype);
  bool usable = info.itemsize == size && reinterpret_cast<uintptr_t>(info.buf) % size == 0;
  Layout layout;
  for (int d = 0; d < info.ndim; ++d) {
    const bool regular = info.strides[d] >= 0 && info.strides[d] % size == 0;
    usable &= regular || info.shape[d] <= 1;
    layout.shape.push_back(info.shape[d]);
    layout.strides.push_back(regular ? info.strides[d] / size : 1);
  }
  if (!usable) {
    fail<ErrorKind::Value>(
        "from_numpy: a tensor cannot share an array that has a negative stride "
        "or is not aligned; pass array.copy()");
  }
  Ref<Storage> storage = Storage::borrow({}, info.buf, owner);
  // Eager code would wrap a new array at each call, where a program would keep changing this one.
  storage->read_only = info.readonly || context().recorder;
  return Tensor::make(layout, dtype, std::move(storage));
}

// What NumPy's array interface needs, and a tensor that keeps the memory alive.
py::tuple describe_memory(const Tensor& x, const std::string& reader) {
  require_values(x, reader);
  py::tuple strides(x->rank());
  for (int d = 0; d < x->rank(); ++d) strides[d] = x->strides[d] * item_size(x->dtype);
  static std::max_align_t nothing;  // NumPy takes no null address
  const void* const address = x->storage->data ? static_cast<void*>(x->data()) : &nothing;
  return py::make_tuple(reinterpret_cast<uintptr_t>(address), x->storage->read_only, strides,
                        alias(x));
}

}  // namespace

py::object item(const Tensor& x, std::string_view reader) {
  require_values(x, reader);
  if (x->numel() != 1) fail(reader, " needs a tensor of one element, got shape ", x->shape);
  return dispatch(x->dtype, [&]<class T>() { return py::cast(*x->data_as<T>()); });
}

void define_arrays(py::module_& module) {
  module.def("_share_array", share_array);
  module.def("_describe_memory", describe_memory);
}

}  // namespace mg::python
