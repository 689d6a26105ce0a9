#include "cuda/library_product.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/allocator.h"
#include "cuda/cublas.h"

namespace mg::cuda {
namespace {

using namespace cublas;

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // NVIDIA's advice for Hopper
// Tensor cores ask for no more, so that operands get one algorithm wherever they are allocated.
constexpr uintptr_t kEnoughAlignment = 16;

struct Library {
  template <class Function>
  Function* find(const char* name) {
    void* const found = symbol(name);
    is_complete &= found != nullptr;
    return reinterpret_cast<Function*>(found);
  }

  bool is_complete = true;
#define MINIGRAD_FIND(member, name) name* member = find<name>("cublasLt" #name)
  MINIGRAD_FIND(create, Create);
  MINIGRAD_FIND(status_name, GetStatusName);
  MINIGRAD_FIND(create_matmul, MatmulDescCreate);
  MINIGRAD_FIND(set_of_matmul, MatmulDescSetAttribute);
  MINIGRAD_FIND(destroy_matmul, MatmulDescDestroy);
  MINIGRAD_FIND(create_layout, MatrixLayoutCreate);
  MINIGRAD_FIND(set_of_layout, MatrixLayoutSetAttribute);
  MINIGRAD_FIND(destroy_layout, MatrixLayoutDestroy);
  MINIGRAD_FIND(create_preference, MatmulPreferenceCreate);
  MINIGRAD_FIND(set_of_preference, MatmulPreferenceSetAttribute);
  MINIGRAD_FIND(destroy_preference, MatmulPreferenceDestroy);
  MINIGRAD_FIND(choose, MatmulAlgoGetHeuristic);
  Multiply* multiply = find<Multiply>("cublasLtMatmul");
};

template <class T>
using Owned = std::unique_ptr<T, Status (*)(T*)>;

// A device has one stream, so its threads lose nothing by taking turns with one handle and one
// workspace. A plan's first run makes them, so they exist whichever thread captures it later. They
// are never freed, since graphs hold the workspace's address.
struct {
  std::mutex mutex;
  Handle handle = nullptr;
  void* workspace = nullptr;
} devices[kMaxGpus];

cudaDataType type_of(DType dtype) {
  return dtype == DType::Float16    ? CUDA_R_16F
         : dtype == DType::BFloat16 ? CUDA_R_16BF
         : dtype == DType::Float32  ? CUDA_R_32F
                                    : CUDA_R_64F;
}

class Described final : public LibraryProduct {
 public:
  Described(const Library& library, const Problem& p)
      : library_(library),
        problem_(p),
        matmul_(describe_matmul()),
        a_(describe(p.a, p.rows, p.depth)),
        b_(describe(p.b, p.depth, p.columns)),
        c_(describe(p.c, p.rows, p.columns)) {}

  bool run(Device device, const void* a, const void* b, const void* bias, void* c) const override {
    const std::lock_guard own_lock(mutex_);
    auto& [mutex, handle, workspace] = devices[device.index];
    const std::lock_guard lock(mutex);
    if (!handle) empty_cache(device);  // which may hold the room that the library needs
    if (!workspace) MINIGRAD_CHECK(cudaMalloc(&workspace, kWorkspaceBytes));
    if (Handle made = nullptr; !handle) expect(library_.create(&made)), handle = made;

    // The choice reads the alignment of the bias from its address.
    if (problem_.has_bias) set(library_.set_of_matmul, matmul_, kBias, bias);
    const uint32_t alignment = alignment_of({a, b, bias, c});
    auto found = choices_.find({device.index, alignment});
    if (found == choices_.end())
      found = choices_.insert({{device.index, alignment}, choose(handle, alignment)}).first;
    if (found->second.status != kSuccess) return false;

    const double doubles[] = {1, 0};
    const float floats[] = {1, 0};
    const auto scale = [&](int i) -> const void* {
      return problem_.dtype == DType::Float64 ? static_cast<const void*>(doubles + i) : floats + i;
    };
    expect(library_.multiply(handle, matmul_.get(), scale(0), a, a_.get(), b, b_.get(), scale(1), c,
                             c_.get(), c, c_.get(), &found->second.algorithm, workspace,
                             kWorkspaceBytes, stream()));
    return true;
  }

 private:
  void expect(Status status) const {
    if (status != kSuccess) fail("cuBLASLt: ", library_.status_name(status), ", in a product");
  }

  template <class Setter, class T, class Key, class Value>
  void set(Setter setter, const Owned<T>& descriptor, Key key, Value value) const {
    expect(setter(descriptor.get(), key, &value, sizeof value));
  }

  Owned<Matmul> describe_matmul() const {
    const DType sums = widened(problem_.dtype);
    const bool rounds = allow_tf32 && problem_.dtype == DType::Float32;
    const Compute compute = sums == DType::Float64 ? kFloat64 : rounds ? kTf32 : kFloat32;
    Matmul* made = nullptr;
    expect(library_.create_matmul(&made, compute, type_of(sums)));
    Owned<Matmul> matmul(made, library_.destroy_matmul);
    const auto setter = library_.set_of_matmul;
    set(setter, matmul, kOperationOfA, problem_.a.is_transposed ? kTransposed : kAsIs);
    set(setter, matmul, kOperationOfB, problem_.b.is_transposed ? kTransposed : kAsIs);
    if (problem_.has_bias) set(setter, matmul, kEpilogue, kAddsBias);
    return matmul;
  }

  Owned<cublas::Layout> describe(Operand x, int64_t rows, int64_t columns) const {
    if (x.is_transposed) std::swap(rows, columns);
    cublas::Layout* made = nullptr;
    expect(library_.create_layout(&made, type_of(problem_.dtype), rows, columns, x.leading));
    Owned<cublas::Layout> layout(made, library_.destroy_layout);
    if (problem_.batches == 1) return layout;
    set(library_.set_of_layout, layout, kBatches, int32_t(problem_.batches));
    set(library_.set_of_layout, layout, kBatchStride, x.batch_stride);
    return layout;
  }

  // That of every matrix of every batch.
  uint32_t alignment_of(std::initializer_list<const void*> addresses) const {
    uintptr_t bits = kEnoughAlignment;
    for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
    for (const Operand& x : {problem_.a, problem_.b, problem_.c})
      bits |= (problem_.batches > 1) * x.batch_stride * item_size(problem_.dtype);
    return bits & (0 - bits);
  }

  Choice choose(Handle handle, uint32_t alignment) const {
    Preference* made = nullptr;
    expect(library_.create_preference(&made));
    const Owned<Preference> wishes(made, library_.destroy_preference);
    const auto setter = library_.set_of_preference;
    set(setter, wishes, kMostWorkspace, kWorkspaceBytes);
    // The others keep the parts of a long sum in the result's dtype.
    set(setter, wishes, kReductions, kInComputeType);
    for (PreferenceKey key : {kAlignmentOfA, kAlignmentOfB, kAlignmentOfC, kAlignmentOfD})
      set(setter, wishes, key, alignment);
    Choice choice = {};
    int count = 0;
    const Status status = library_.choose(handle, matmul_.get(), a_.get(), b_.get(), c_.get(),
                                          c_.get(), made, 1, &choice, &count);
    if (status != kNotSupported) expect(status);
    if (count == 0) choice.status = kNotSupported;
    return choice;
  }

  const Library library_;
  const Problem problem_;
  const Owned<Matmul> matmul_;
  const Owned<cublas::Layout> a_, b_, c_;
  mutable std::mutex mutex_;  // for the bias in matmul_, and for the choices
  mutable std::map<std::pair<int, uint32_t>, Choice> choices_;  // by device and alignment
};

}  // namespace

std::unique_ptr<const LibraryProduct> LibraryProduct::make(const Problem& problem) {
  const char* const wanted = std::getenv("MINIGRAD_CUDA_CUBLAS");
  if (wanted && std::string_view(wanted) == "0") return nullptr;
  // Not a static, whose guard would be held while finding the library takes the GIL.
  const Library library;
  return library.is_complete ? std::make_unique<Described>(library, problem) : nullptr;
}

}  // namespace mg::cuda
