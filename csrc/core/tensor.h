#pragma once

#include <functional>
#include <memory>

#include "core/kernel.h"
#include "core/layout.h"
#include "core/ref.h"

namespace mg {

struct Deferred;
struct TensorImpl;

// The memory behind a tensor and its views. A recorder's storages have none.
struct Storage : Counted {
  ~Storage() override;

  static Ref<Storage> allocate(Device device, size_t bytes);
  // Memory that belongs to someone else; `owner` keeps it alive.
  static Ref<Storage> borrow(Device device, void* data, std::shared_ptr<void> owner = {});

  // For those who would write without apply(): plans, and other libraries.
  bool is_shared_read_only() const { return read_only || on_write; }

  // Whether another library or process may have written it, which `writes` would not count.
  bool is_exposed() const { return lent || owner; }

  // Whether that is so just now. Otherwise `changes` grows with every write.
  bool is_on_loan() const { return open_loans || owner; }
  uint64_t changes() const { return writes + loans; }

  std::byte* memory() {
    if (deferred) [[unlikely]]
      settle();
    return data;
  }
  void settle();

  std::byte* data = nullptr;
  std::shared_ptr<Deferred> deferred;  // if so, memory() makes `data`; see growth.h
  size_t owned_bytes = 0;
  std::shared_ptr<void> owner;
  std::shared_ptr<void> dependents;  // see program/weights.cpp
  // For a weight that is computed from parameters: passes each write on to them.
  using OnWrite = std::function<void(const TensorImpl& written)>;
  std::shared_ptr<const OnWrite> on_write;
  Device device;
  bool read_only = false;
  bool lent = false;                                // an array of another library may point into it
  std::atomic<uint32_t> loans = 0, open_loans = 0;  // how many there have been, and still are
  uint64_t version = 0;     // counts writes, so that backward can tell that a saved tensor changed
  uint64_t writes = 0;      // counts those through .data too
  uint64_t body = 0;        // the control-flow body that made it, which alone may write it
  uint64_t checkpoint = 0;  // the id of the activation checkpoint whose code made it
  int buffer = -1;          // its number in a graph that is being lowered
};

struct Node;
struct Hooks;
using Tensor = Ref<TensorImpl>;
using Tensors = SmallVector<Tensor, 3>;

// In a program, whether a gradient exists can depend on the branch that a run takes. Then `present`
// is a 0-d bool on the host that tells; otherwise it is null.
struct Gradient {
  Tensor value = {};
  Tensor present = {};
};

struct TensorImpl : Counted, Layout {
  TensorImpl(const Dims& shape, DType dtype) : Layout{shape, {}}, dtype(dtype) {}
  TensorImpl(const Layout& layout, DType dtype, Ref<Storage> storage)
      : Layout(layout), dtype(dtype), storage(std::move(storage)) {}

  DType dtype;
  bool silent = false;  // reached through .data: writes leave the version alone
  Ref<Storage> storage;

  // Autograd. See autograd/tape.h, whose functions keep these consistent.
  bool wants_grad = false;    // a leaf that requires a gradient
  bool untracked = false;     // a view that was made while the tape was off
  bool foreign = false;       // stands in a trace for a tensor whose history lies outside it
  uint32_t output_index = 0;  // among the outputs of `node`
  uint64_t rebases = 0;       // of a base: changes of its history; of a view: those it has seen
  Ref<Node> node;
  Tensor base;  // of a view; never a view itself
  Gradient grad;
  Ref<Hooks> hooks;  // of a leaf; any other tensor has here only the hook of retain_grad()

  // A proxy has no data: it is value number `value` of the recorder with this id.
  uint64_t recorder = 0;
  int value = -1;

  void* python_object = nullptr;  // weak, and touched only under the GIL

  Device device() const { return storage->device; }
  std::byte* data() const { return storage->memory() + offset * item_size(dtype); }
  template <class T>
  T* data_as() const {
    return reinterpret_cast<T*>(data());
  }
  Array array() const { return {data(), dtype, true, sizes(), strides, device()}; }
};

// The bytes that a dense tensor needs. Raises, with the shape, if they overflow.
size_t byte_size(const Dims& shape, DType dtype);

// A real, contiguous tensor with arbitrary contents, whether or not a recorder is active.
Tensor allocate_tensor(const Dims& shape, DType dtype, Device device = {});

// Another handle to the same elements, or the same proxy, without history. Nothing is recorded.
Tensor alias(const Tensor& tensor);

// Whether the address ranges of two tensors meet. Proxies meet only within one storage.
bool may_overlap(const TensorImpl& a, const TensorImpl& b);

// "float32 (32, 784)"
std::string to_text(const Tensor& tensor);

}  // namespace mg
