#include <pybind11/numpy.h>
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "core/gpu.h"
#include "core/recorder.h"
#include "python/binding.h"
#include "python/dlpack.h"
#include "python/gil.h"

// Values in and out: Python numbers, and arrays through the buffer protocol and DLPack.
namespace mg::python {
namespace {

// Waits, as it ends, for all streams of a GPU: a loan's end cannot name the other library's stream,
// which is unknown or may have been destroyed.
class Fence {
 public:
  explicit Fence(Gpu& gpu) : gpu_(gpu) {}
  Fence(const Fence&) = delete;
  ~Fence() {
    yielding_gil([&] { gpu_.wait_for_all(); });
  }

 private:
  Gpu& gpu_;
};

struct BorrowedOnGpu {
  Fence fence;
  PyObject* owner;
};

// The last reference to an array may go away on any thread, with or without the GIL.
struct GiveBack {
  int64_t bytes = 0;  // from its first element to its last

  void operator()(Py_buffer* held) const {
    with_gil([&] { PyBuffer_Release(held); });
    delete held;
  }
  void operator()(BorrowedOnGpu* held) const {
    PyObject* const owner = held->owner;
    delete held;
    with_gil([&] { Py_DECREF(owner); });
  }
};

// The caller has checked the array's dtype.
Tensor share_array(py::handle array, DType dtype) {
  auto buffer = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array.ptr(), buffer.get(), PyBUF_STRIDES) != 0)
    throw py::error_already_set();
  const Py_buffer& info = *buffer;
  const std::shared_ptr<Py_buffer> owner(buffer.release(), GiveBack());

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
  std::get_deleter<GiveBack>(owner)->bytes = layout.extent() * size;
  Ref<Storage> storage = Storage::borrow({}, info.buf, owner);
  // Eager code would wrap a new array at each call, where a program would keep changing this one.
  storage->read_only = info.readonly || context().recorder;
  return Tensor::make(layout, dtype, std::move(storage));
}

// The caller has checked the layout. Our work waits for `stream`, unless that is 0.
Tensor share_gpu_memory(uintptr_t address, DType dtype, const Dims& shape, const Dims& strides,
                        Device device, bool read_only, uintptr_t stream, py::handle owner) {
  Gpu& gpu = gpu_of(device);
  if (stream) gpu.order(stream, gpu.stream());
  Layout layout = {shape, {}};
  for (Dim stride : strides) layout.strides.push_back(stride.value());
  const std::shared_ptr<void> held(new BorrowedOnGpu{Fence(gpu), owner.inc_ref().ptr()},
                                   GiveBack{layout.extent() * item_size(dtype)});
  Ref<Storage> storage = Storage::borrow(device, reinterpret_cast<void*>(address), held);
  storage->read_only = read_only;
  return Tensor::make(layout, dtype, std::move(storage));
}

void begin_loan(Storage& storage) { storage.lent = true, ++storage.open_loans, ++storage.loans; }

// Keeps memory alive while another library may use it.
struct OnLoan {
  explicit OnLoan(const Tensor& x) : tensor(alias(x)) { begin_loan(*x->storage); }
  OnLoan(const OnLoan&) = delete;
  ~OnLoan() { --tensor->storage->open_loans; }

  Tensor tensor;
};

// What an array interface needs, and a tensor that keeps the memory alive. It may be a GPU's.
Typed<"tuple[int, bool, tuple[int, ...], Tensor]"> describe_memory(const Tensor& x,
                                                                   const std::string& reader,
                                                                   bool lends) {
  require_values(x, reader);
  if (lends) begin_loan(*x->storage);  // a bare address is never given back
  py::tuple strides(x->rank());
  for (int d = 0; d < x->rank(); ++d) strides[d] = x->strides[d] * item_size(x->dtype);
  const void* const address = x->storage->memory() ? x->data() : nullptr;
  return py::make_tuple(reinterpret_cast<uintptr_t>(address), x->storage->is_shared_read_only(),
                        strides, alias(x));
}

// The array has the memory on loan.
py::object as_array(const Tensor& x, const std::string& reader, py::handle dtype) {
  require_values(x, reader);
  if (!x->device().is_host()) {
    fail<ErrorKind::Type>(reader, ": this tensor is on ", x->device(),
                          "; copy it with cpu() first");
  }
  const py::capsule loan(new OnLoan(x), [](void* held) { delete static_cast<OnLoan*>(held); });
  Ints strides = x->strides;
  for (int64_t& stride : strides) stride *= item_size(x->dtype);
  alignas(kAlignment) static constexpr char kNowhere = 0;  // NumPy takes no null
  const void* const address = x->storage->memory() ? x->data() : nullptr;
  py::array array(py::reinterpret_borrow<py::dtype>(dtype), x->sizes(), strides,
                  address ? address : &kNowhere, loan);
  if (x->storage->is_shared_read_only()) array.attr("setflags")(false);
  return array;
}

int64_t storage_bytes(Storage& storage) {
  storage.memory();
  const auto* const borrowed = std::get_deleter<GiveBack>(storage.owner);
  return borrowed ? borrowed->bytes : storage.owned_bytes;
}

// All the bytes that x lies in. Where their owner has not said how many, they end with x.
Tensor whole_storage(const Tensor& x) {
  require_values(x, "untyped_storage()");
  const int64_t end = x->extent() ? (x->offset + x->extent()) * item_size(x->dtype) : 0;
  const int64_t bytes = std::max(end, storage_bytes(*x->storage));
  return Tensor::make(Layout{{bytes}, {1}}, DType::UInt8, x->storage);
}

// The caller has checked the layout, and found its `extent`. An offset of -1 is that of x.
Tensor as_strided(const Tensor& x, const Dims& shape, const Ints& strides, int64_t offset,
                  int64_t extent) {
  const Tensor from = devices_known() ? lifted(x) : x;
  if (context().recorder &&
      (!strides_known() || offset >= 0 || !from->is_dense() || extent > from->extent())) {
    fail<ErrorKind::Trace>(
        "as_strided: a program does not know the memory around a tensor. Use unfold(), expand() "
        "or slices");
  }
  if (!context().recorder) require_values(x, "as_strided()");
  byte_size(shape, x->dtype);
  const Layout to = {shape, strides, offset < 0 ? from->offset : offset};
  const int64_t end = from->offset + from->extent();
  const int64_t stored =
      std::max(end, storage_bytes(*from->storage) / int64_t(item_size(x->dtype)));
  if (extent > 0 && extent > stored - to.offset) {
    fail("as_strided: shape ", shape, " with strides ", strides, " from offset ", to.offset,
         " is out of bounds for a storage of ", stored, " elements");
  }
  const bool inside = extent == 0 || (to.offset >= from->offset && to.offset + extent <= end);
  if (context().grad_enabled && requires_grad(from) && !(inside && from->is_injective())) {
    fail(
        "as_strided: no gradient can be found for a view that leaves its input, or whose input "
        "overlaps itself. Take it of the tensor that owns the memory, or detach() first");
  }
  return apply_one(as_strided_op, {from}, describe_view(to, *from));
}

// The same layout over a copy of the whole storage, which `memo` keeps for its other tensors.
Tensor copy_with_storage(const Tensor& x, py::dict memo) {
  require_values(x, "deepcopy");
  const py::tuple key = py::make_tuple("storage", reinterpret_cast<uintptr_t>(x->storage.get()));
  if (!memo.contains(key)) {
    const int64_t bytes = storage_bytes(*x->storage);
    if (bytes < (x->offset + x->extent()) * item_size(x->dtype)) return clone(alias(x));
    const Tensor whole = Tensor::make(Layout{{bytes}, {1}}, DType::UInt8, x->storage);
    memo[key] = py::make_tuple(clone(whole), whole);  // so that no other storage gets its address
  }
  const py::tuple known = memo[key];
  return Tensor::make(*x, x->dtype, unwrap(known[0].ptr())->storage);
}

// ---- Memory that processes share ----

// Python's own mmap would hold a second file descriptor.
struct Mapping {
  Mapping(int file, size_t bytes)
      : data(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)), bytes(bytes) {
    if (data == MAP_FAILED)
      fail("cannot map ", bytes, " bytes of shared memory: ", strerror(errno));
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, bytes); }

  void* const data;
  const size_t bytes;
};

// The tensor and all its views go on in the memory of `bytes`, which has room for them. Gives what
// keeps the old memory alive, if arrays may still point into it.
py::object move_into(const Tensor& x, const Tensor& bytes) {
  require_values(x, "share_memory_()");
  Storage &storage = *x->storage, &other = *bytes->storage;
  const int64_t size = storage_bytes(storage);
  if (size < (x->offset + x->extent()) * item_size(x->dtype) && x->numel() != 0)
    fail("share_memory_: the extent of this tensor's memory is unknown; share a clone() of it");
  if (size) std::memcpy(other.data, storage.data, size);
  std::swap(storage.data, other.data);
  std::swap(storage.owned_bytes, other.owned_bytes);
  std::swap(storage.owner, other.owner);
  storage.read_only = false;
  return std::exchange(storage.lent, false) ? wrap(alias(bytes)) : py::none();
}

py::object array_behind(const Tensor& x) {
  const std::shared_ptr<void>& owner = x->storage->owner;
  if (!x->device().is_host() || !std::get_deleter<GiveBack>(owner)) return py::none();
  PyObject* const array = static_cast<const Py_buffer*>(owner.get())->obj;
  return array ? py::reinterpret_borrow<py::object>(array) : py::none();
}

// The layout is one that a tensor over these bytes has had.
Tensor laid_over(const Tensor& bytes, DType dtype, const Dims& shape, const Dims& strides,
                 int64_t offset) {
  Layout layout = {shape, {}};
  for (Dim stride : strides) layout.strides.push_back(stride.value());
  layout.offset = offset;
  return Tensor::make(layout, dtype, bytes->storage);
}

// ---- DLPack ----

template <class Loan>
constexpr bool kIsVersioned = std::same_as<Loan, dlpack::VersionedLoan>;

dlpack::Element element_of(DType dtype) {
  using dlpack::Element;
  return {.code = dtype == DType::Bool       ? Element::kBool
                  : dtype == DType::UInt8    ? Element::kUInt
                  : dtype == DType::BFloat16 ? Element::kBFloat
                  : is_floating(dtype)       ? Element::kFloat
                                             : Element::kInt,
          .bits = static_cast<uint8_t>(8 * item_size(dtype))};
}

// The loan holds no Python object, so it may end on any thread, and after Python has. `stream`
// is the consumer's, or 0 if it asks for no ordering.
template <class Loan>
py::object lend(const Tensor& x, [[maybe_unused]] bool copied, uintptr_t stream) {
  struct Lender : OnLoan {
    using OnLoan::OnLoan;
    std::optional<Fence> fence = {};  // ends first, before the allocator has the block again
    Loan loan = {};
  };
  require_values(x, "__dlpack__()");
  if (x->storage->is_shared_read_only() && !kIsVersioned<Loan>) {
    throw py::buffer_error("__dlpack__: only DLPack 1 can say that a tensor is read-only");
  }
  std::unique_ptr<Lender> lender(new Lender(x));
  const Device device = x->device();
  if (stream && !device.is_host()) {
    Gpu& gpu = gpu_of(device);
    gpu.order(gpu.stream(), stream);
    // Our later work waits for the legacy default stream by itself.
    if (stream != dlpack::kLegacyStream && stream != gpu.stream()) lender->fence.emplace(gpu);
  }
  Loan& loan = lender->loan;
  loan.view = {.data = x->storage->memory() ? x->data() : nullptr,
               .device_type = device.is_host() ? dlpack::kHost : dlpack::kCuda,
               .device_index = device.is_host() ? 0 : device.index,
               .rank = x->rank(),
               .element = element_of(x->dtype),
               .shape = lender->tensor->sizes().data(),
               .strides = lender->tensor->strides.data(),
               .byte_offset = 0};
  loan.lender = lender.get();
  loan.release = [](Loan* ended) { delete static_cast<Lender*>(ended->lender); };
  if constexpr (kIsVersioned<Loan>) {
    loan.flags = (x->storage->is_shared_read_only() ? dlpack::kReadOnly : 0) |
                 (copied ? dlpack::kCopied : 0);
  }
  PyObject* const capsule = PyCapsule_New(&loan, Loan::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Loan::kName)) return;
    auto* const unused = static_cast<Loan*>(PyCapsule_GetPointer(self, Loan::kName));
    unused->release(unused);
  });
  if (!capsule) throw py::error_already_set();
  lender.release();
  return py::reinterpret_steal<py::object>(capsule);
}

// The device, the dtype, the shape, and what describe_memory() gives. A refused capsule keeps its
// loan.
template <class Loan>
py::tuple accept(py::handle capsule) {
  auto* const loan = static_cast<Loan*>(PyCapsule_GetPointer(capsule.ptr(), Loan::kName));
  bool read_only = false;
  if constexpr (kIsVersioned<Loan>) {
    if (loan->major != 1)
      throw py::buffer_error(concat("from_dlpack: expected DLPack 1, got ", loan->major));
    read_only = loan->flags & dlpack::kReadOnly;
  }
  const dlpack::View& view = loan->view;
  Device device;
  if (view.device_type == dlpack::kCuda || view.device_type == dlpack::kManaged) {
    device = resolved(Device::parse(concat("cuda:", view.device_index)));
  } else if (view.device_type != dlpack::kHost && view.device_type != dlpack::kPinnedHost) {
    throw py::buffer_error("from_dlpack: the memory is not on the CPU or a CUDA device; move it");
  }
  int number = 0;
  while (number < kDTypeCount && element_of(static_cast<DType>(number)) != view.element) ++number;
  if (number == kDTypeCount) {
    throw py::buffer_error("from_dlpack: no dtype matches these elements; convert them first");
  }
  const DType dtype = static_cast<DType>(number);
  py::list shape, strides;
  for (int d = 0; d < view.rank; ++d) {
    shape.append(view.shape[d]);
    // CuPy divides a negative stride as if it were unsigned, which wrapping around undoes.
    if (view.strides) strides.append(int64_t(uint64_t(view.strides[d]) * item_size(dtype)));
  }
  const py::capsule owner(loan, [](void* pointer) {
    auto* const ended = static_cast<Loan*>(pointer);
    if (ended->release) ended->release(ended);
  });
  PyCapsule_SetName(capsule.ptr(), Loan::kUsedName);
  return py::make_tuple(device, dtype, py::tuple(shape),
                        reinterpret_cast<uintptr_t>(view.data) + view.byte_offset, read_only,
                        view.strides ? py::object(py::tuple(strides)) : py::none(), owner);
}

py::tuple accept_capsule(py::handle capsule) {
  using dlpack::LegacyLoan, dlpack::VersionedLoan;
  if (PyCapsule_IsValid(capsule.ptr(), VersionedLoan::kName)) return accept<VersionedLoan>(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), LegacyLoan::kName)) return accept<LegacyLoan>(capsule);
  fail("from_dlpack: expected an object with __dlpack__(), or a capsule that is not yet used, got ",
       Py_TYPE(capsule.ptr())->tp_name);
}

}  // namespace

Tensor view_as_dtype(const Tensor& x, DType dtype) {
  if (dtype == x->dtype) return detach(x);
  if (context().recorder)
    fail<ErrorKind::Trace>("view: a program cannot see one piece of memory as two dtypes");
  require_values(x, "view()");
  if (x->storage->on_write) fail("view: a computed weight has only one dtype; clone() it first");
  const Tensor bits = alias(x);
  bits->dtype = dtype;
  const int64_t from = item_size(x->dtype), to = item_size(dtype);
  if (from == to) return bits;
  bool fits = x->rank() > 0 && (x->strides.back() == 1 || x->numel() == 0) &&
              reinterpret_cast<uintptr_t>(x->storage->memory()) % to == 0;
  const auto rescaled = [&](int64_t count) {
    fits &= !__builtin_mul_overflow(count, from, &count) && count % to == 0;
    return count / to;
  };
  bits->offset = rescaled(x->offset);
  for (int d = 0; d < x->rank() - 1; ++d) bits->strides[d] = rescaled(x->strides[d]);
  if (fits) bits->shape.back() = rescaled(x->sizes().back()), bits->strides.back() = 1;
  if (!fits) {
    fail("view: ", x, " with strides ", x->strides, " and offset ", x->offset,
         " cannot be viewed as ", dtype,
         ": it needs a contiguous last dimension, and rows that start and end on whole elements");
  }
  return bits;
}

py::object item(const Tensor& x, std::string_view reader) {
  require_values(x, reader);
  if (x->numel() != 1) fail(reader, " needs a tensor of one element, got shape ", x->shape);
  if (is_half(x->dtype)) return item(cast(alias(x), DType::Float32), reader);
  return dispatch(x->dtype, [&]<class T>() { return py::cast(value_of<T>(x)); });
}

namespace {

// Tells whether tensors still have the elements that they had, as far as our own writes go.
struct Stamp {
  explicit Stamp(const Tensors& tensors) {
    for (const Tensor& x : tensors) seen.emplace_back(alias(x), x->storage->writes);
  }

  bool holds(const Tensors& tensors) const {
    if (tensors.size() != seen.size()) return false;
    return std::equal(tensors.begin(), tensors.end(), seen.begin(),
                      [](const Tensor& x, const auto& old) {
                        return x->storage == old.first->storage && x->dtype == old.first->dtype &&
                               x->storage->writes == old.second && x->same_elements(*old.first);
                      });
  }

  // Whether another library may write one.
  bool is_exposed() const {
    return std::ranges::any_of(seen,
                               [](const auto& old) { return old.first->storage->is_exposed(); });
  }

  std::vector<std::pair<Tensor, uint64_t>> seen;
};

}  // namespace

void define_arrays(py::module_& module) {
  py::class_<Stamp>(module, "_Stamp")
      .def(py::init<Tensors>())
      .def("holds", &Stamp::holds)
      .def("is_exposed", &Stamp::is_exposed);
  py::class_<Mapping>(module, "_Mapping")
      .def(py::init<int, size_t>())
      .def("address", [](const Mapping& self) { return reinterpret_cast<uintptr_t>(self.data); });
  module.def("_bytes_behind", [](const Tensor& x) { return storage_bytes(*x->storage); });
  module.def("_move_into", move_into);
  module.def("_array_behind", array_behind);
  module.def("_laid_over", laid_over);
  module.def("_share_array", share_array);
  module.def("_share_gpu_memory", share_gpu_memory);
  module.def("_as_array", as_array);
  module.def("_describe_memory", describe_memory, py::arg("x"), py::arg("reader"),
             py::arg("lends") = false);
  module.def("_stream_of", [](Device device) { return gpu_of(device).stream(); });
  module.def("_gpu_holding", [](uintptr_t address) {
    gpu_of({DeviceType::CUDA});
    return cuda_driver->index_of(reinterpret_cast<const void*>(address));
  });
  module.def("_as_strided", as_strided);
  module.def("_whole_storage", whole_storage);
  module.def("_copy_with_storage", copy_with_storage);
  module.def("_to_capsule", [](const Tensor& x, bool versioned, bool copied, uintptr_t stream) {
    return (versioned ? lend<dlpack::VersionedLoan> : lend<dlpack::LegacyLoan>)(x, copied, stream);
  });
  module.def("_accept_capsule", accept_capsule);
  module.def("_storage_id",
             [](const Tensor& x) { return reinterpret_cast<uintptr_t>(lifted(x)->storage.get()); });
  module.def("_storage_offset", [](const Tensor& x) {
    require_values(x, "storage_offset()");
    return x->offset;
  });
}

}  // namespace mg::python
