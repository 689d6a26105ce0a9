#pragma once

#include <array>
#include <vector>

#include "core/cuts.h"
#include "core/error.h"
#include "core/tensor.h"

namespace mg {

// The tensors that an operation is applied to, borrowed. An optional one may be null.
class Inputs {
 public:
  struct Borrowed {
    Borrowed(const Tensor& tensor) : tensor(&tensor) {}
    operator const Tensor&() const { return *tensor; }
    const Tensor* tensor;
  };

  Inputs(std::initializer_list<Borrowed> tensors) : items_(tensors) {}
  Inputs(const Tensors& tensors) {
    items_.reserve(tensors.size());
    for (const Tensor& tensor : tensors) items_.push_back(tensor);
  }

  size_t size() const { return items_.size(); }
  const Tensor& operator[](size_t i) const { return items_[i]; }
  const Borrowed* begin() const { return items_.begin(); }
  const Borrowed* end() const { return items_.end(); }

 private:
  SmallVector<Borrowed, 6> items_;
};

enum Tag : uint32_t {
  kElementwise = 1 << 0,  // broadcasts its inputs, and can be fused
  kView = 1 << 1,         // the result may share the memory of input 0
  kCanFail = 1 << 2,      // the kernel checks values, so it is never removed or reordered
  kUpdate = 1 << 3,       // an optimizer's step
  // Every float output has a history, not just the first, and all inputs are saved.
  kManyGradients = 1 << 4,
  kStored = 1 << 5,      // saved models may hold it, so its name and its schema are there for good
  kAnyDevices = 1 << 6,  // its operands may be on several devices; it says where its results are
  kCreates = 1 << 7,     // its result is on Attrs::device

  // What an elementwise operation takes and gives.
  kUnary = 1 << 8,       // Python gets a function, a method and an in-place method of this name
  kBinary = 1 << 9,      // likewise
  kFloating = 1 << 10,   // integers are promoted to floats
  kNumeric = 1 << 11,    // not for bool
  kIntegral = 1 << 12,   // not for floats
  kPredicate = 1 << 13,  // the result is bool

  kUploads = 1 << 14,        // on a GPU, takes from the host any input that it does not write
  kFolded = 1 << 15,         // its node on the tape stands for many; see autograd/engine.h
  kHasPayload = 1 << 16,     // of a stored one: it takes an Attrs::payload beside its schema
  kTakesEpilogue = 1 << 17,  // its kernels on the host report finished parts; see cpu/epilogue.h
  kOverwrites = 1 << 18,     // on the host, its first result may take the very elements of an input
};

// What a gradient rule reads of the forward call.
enum Read : uint16_t {
  kIn0 = 1 << 0,
  kIn1 = 1 << 1,
  kIn2 = 1 << 2,
  kIn3 = 1 << 3,
  kIn4 = 1 << 4,
  kOut0 = 1 << 8,
  kOut1 = 1 << 9,
  kOut2 = 1 << 10,
};
using Reads = std::array<uint16_t, 5>;  // for the gradient of each input

struct Inference;
struct Backward;

// The one definition of an operation, for every mode and device.
struct Op {
  std::string_view name;
  uint32_t tags = 0;
  Input inputs[6] = {};
  const Schema* schema = nullptr;  // of its attributes

  // Checks what the schema cannot, and declares the results. Sizes may be free: what cannot be
  // decided yet passes, and is checked again when the program is replayed.
  void (*infer)(Inference&) = nullptr;

  // For a view, sets the strides of `to` and moves its offset, which starts as that of `from`.
  void (*restride)(const Layout& from, Layout& to, const Attrs&) = nullptr;

  // The gradient for one input, through apply(). The engine sums out broadcast axes and casts.
  // Without a rule, results have no history.
  Tensor (*gradient)(Backward&, size_t input) = nullptr;
  Reads reads = {};  // by the rule

  // Whether the kernel changes this input in place.
  bool (*writes)(size_t input) = nullptr;

  // May do the work through other operations instead, and then returns true.
  bool (*expand)(const Inputs&, const Attrs&, Tensors& results) = nullptr;

  // Its one result from simpler operations. Export takes this where it lacks the operation itself,
  // and so does the tape if there is no gradient rule.
  Tensor (*decompose)(const Inputs&, const Attrs&) = nullptr;

  // The arithmetic of a call, for the profiler, which knows that of elementwise operations.
  double (*flops)(const Call&) = nullptr;

  // The ways in which a call can be made in blocks, outer axes first. Elementwise ones need no
  // rule.
  Cuts (*cuts)(const Call&) = nullptr;

  Kernel kernels[kDeviceTypeCount] = {};
  Kernel half_kernels[kDeviceTypeCount] = {};  // if given, these take the calls with 16-bit floats

  // Set for a Primitive.
  size_t arity = 0;
  bool is_checked = false;

  std::span<const Attribute> attributes() const {
    if (!schema) return {};
    return {schema->attributes, size_t(schema->size)};
  }
  bool is(uint32_t tag) const { return tags & tag; }
  bool writes_input(size_t input) const { return writes && writes(input); }
};

// An Op that can be found by its name, and whose calls are checked against its inputs and schema.
// Defining one registers it. The few plain Ops are internal to the tape or to programs.
struct Primitive : Op {
  Primitive(const Op& op);
  Primitive(const Primitive&) = delete;
};

// What a shape rule sees.
struct Inference {
  const Op& op;
  const Inputs& in;
  const Attrs& attrs;
  Tensors& out;
  bool has_strides;  // false while an explicit program is built

  // Declares the next result. It is contiguous, unless the rule gives it other dense strides.
  TensorImpl& result(const Dims& shape, DType dtype) {
    return *out.emplace_back(Tensor::make(shape, dtype));
  }
  // For an operation with kAnyDevices.
  TensorImpl& result(const Dims& shape, DType dtype, Device device) {
    result(shape, dtype).storage = Storage::borrow(device, nullptr);
    return *out.back();
  }

  template <ErrorKind kind = ErrorKind::Runtime, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    mg::fail<kind>(op.name, ": ", parts...);
  }
  // The common float dtype of these inputs, of which all but the first may be absent.
  DType floats(std::initializer_list<size_t> inputs) const;
};

// Raises unless the call fits the operation's inputs and schema.
void check_call(const Op& op, const Inputs& inputs, const Attrs& attrs);
std::string to_text(const Attribute& attribute, const Attrs& attrs);

const Op& find_op(std::string_view name);
std::vector<const Op*> all_ops();
const Kernel& kernel_of(const Op& op, const Call& call);
Cuts cuts_of(const Op& op, const Call& call);

// The one entry point: infers the results, then runs the kernel or, under a recorder, appends a
// node, then extends the tape. Defined in ops/apply.cpp.
Tensors apply(const Op& op, const Inputs& inputs, const Attrs& attrs = {});

inline Tensor apply_one(const Op& op, const Inputs& inputs, const Attrs& attrs = {}) {
  return std::move(apply(op, inputs, attrs)[0]);
}

}  // namespace mg
