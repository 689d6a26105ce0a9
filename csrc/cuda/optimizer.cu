#include <cmath>

#include "core/small_vector.h"
#include "core/update_rules.h"
#include "cuda/axes.h"
#include "cuda/copies.h"

namespace mg::cuda {
namespace {

using namespace update_rules;

template <class T>
struct Math {
  using Scalar = T;
  using Value = T;

  __host__ __device__ static T sqrt(T x) { return std::sqrt(x); }
  __host__ __device__ static T abs(T x) { return std::abs(x); }
  __host__ __device__ static double root(double x) { return std::sqrt(x); }
  // By squaring, since every thread does it, and pow() costs more than a thread's elements.
  __host__ __device__ static double power(double x, uint64_t n) {
    double result = 1;
    for (; n != 0; n /= 2, x *= x) result *= n % 2 ? x : 1;
    return result;
  }
};

constexpr int kOperands = 2 + kMaxSlots;
// Elements that a block takes at a time: enough to repay setting up the rule.
constexpr int64_t kChunk = 4 * kBlock;

struct Parameter {
  void* data[kOperands];  // itself, its gradient, then the slots, which are null if not needed
  const bool* present;
  int64_t* step;
  int64_t count;
  uint32_t chunks = 0;
  bool is_double = false;
  uint8_t rank = 0;  // no dimensions if all operands are dense, and alike
  uint16_t first_dimension = 0;
};

struct Dimension {
  int64_t size, strides[kOperands];
};

union Item {
  Parameter parameter = {};
  Dimension dimension;
};

// What all the parameters of a launch share.
struct Group {
  __device__ double setting(int i) const { return i < setting_count ? settings[i * stride] : 0; }
  __device__ int64_t ticket() const { return settings[setting_count * stride]; }

  const double *rate, *settings;
  int64_t stride;
  int setting_count, parameters = 0;
  int64_t chunks = 0;
};

// The parameters of a launch, and then their dimensions.
template <int kCount>
struct Items {
  Item at[kCount];
};

constexpr int items_within(size_t bytes) {
  return (bytes - sizeof(Group) - sizeof(Fault)) / sizeof(Item);
}
// A launch copies all its arguments, used or not, so small models get a kernel with fewer.
constexpr int kFewItems = items_within(4096), kMostItems = items_within(kMaxArgumentBytes);

template <class T, template <class...> class Rule>
__device__ void update_chunk(const Group& group, const Item* items, const Parameter& p,
                             int64_t step, int64_t begin) {
  constexpr int kUsed = 2 + Rule<Math<T>>::kSlots;
  double values[kMaxSettings];
  for (int i = 0; i < kMaxSettings; ++i) values[i] = group.setting(i);
  const Settings settings = {*group.rate, values[0], values[1] != 0, values + 2, step};
  const Update<Math<T>, Rule<Math<T>>> update(settings);
  for (int64_t i = begin + threadIdx.x; i < begin + kChunk && i < p.count; i += kBlock) {
    T* at[kUsed];
    for (int k = 0; k < kUsed; ++k) at[k] = static_cast<T*>(p.data[k]) + (p.rank ? 0 : i);
    for (int64_t d = 0, rest = i; d < p.rank; ++d) {
      const Dimension& dimension = items[p.first_dimension + d].dimension;
      for (int k = 0; k < kUsed; ++k) at[k] += rest % dimension.size * dimension.strides[k];
      rest /= dimension.size;
    }
    Elements<T> e = {*at[0], *at[1], {}};
    for (int k = 2; k < kUsed; ++k) e.slots[k - 2] = p.data[k] ? *at[k] : 0;
    update(e);
    *at[0] = e.param;
    for (int k = 2; k < kUsed; ++k) {
      if (p.data[k]) *at[k] = e.slots[k - 2];
    }
  }
}

// Zero between launches, which never overlap on a device.
__device__ int finished_blocks = 0;

// The bounds keep enough threads resident to use the bandwidth of the memory.
template <template <class...> class Rule, int kItems>
__global__ void __launch_bounds__(kBlock, 4)
    update_group(const __grid_constant__ Group group, Fault fault,
                 const __grid_constant__ Items<kItems> items) {
  if (has_fault(fault)) {
    int64_t& first = fault.record->first_stopped;
    if (first_thread() == 0 && first == 0) first = group.ticket();
    return;
  }
  const bool counts = !kCountsOnlyWithMomentum<Rule<Math<float>>> || group.setting(2) != 0;
  int index = 0;
  for (int64_t chunk = blockIdx.x, first = 0; chunk < group.chunks; chunk += gridDim.x) {
    while (chunk >= first + items.at[index].parameter.chunks) {
      first += items.at[index++].parameter.chunks;
    }
    const Parameter& p = items.at[index].parameter;
    if (p.present && !*p.present) continue;
    const int64_t step = uint64_t(*p.step) + counts, begin = (chunk - first) * kChunk;
    p.is_double ? update_chunk<double, Rule>(group, items.at, p, step, begin)
                : update_chunk<float, Rule>(group, items.at, p, step, begin);
  }

  // The counts advance only when every block has read them.
  __syncthreads();
  __threadfence();
  const bool last = threadIdx.x == 0 && atomicAdd(&finished_blocks, 1) == gridDim.x - 1;
  if (last) finished_blocks = 0;
  if (!__syncthreads_or(last)) return;
  for (int i = threadIdx.x; i < group.parameters; i += kBlock) {
    const Parameter& p = items.at[i].parameter;
    if (!p.present || *p.present) *p.step = uint64_t(*p.step) + counts;
  }
}

// `in` has the parameter, its gradient, the flag, the step count, then the slots. The dimensions
// follow the parameter's memory, so that they join when all operands are, say, channels-last.
Parameter describe(std::span<const Array> in, Axes<kOperands>& axes) {
  const Array* operands[kOperands] = {&in[0], &in[1]};
  for (size_t i = 4; i < in.size(); ++i) {
    if (in[i].defined && in[i].numel() != 0) operands[i - 2] = &in[i];
  }
  SmallVector<int, 8> order;
  for (int d = 0; d < in[0].rank(); ++d) order.push_back(d);
  std::ranges::sort(order, {}, [&](int d) { return in[0].strides[d]; });
  for (int d : order) {
    std::array<int64_t, kOperands> steps;
    for (int k = 0; k < kOperands; ++k) steps[k] = (operands[k] ? *operands[k] : in[0]).strides[d];
    axes.add(in[0].shape[d], steps);
  }
  const bool dense = axes.rank == 1 && std::ranges::count(axes.strides[0], 1) == kOperands;

  Parameter p = {{}, in[2].as<bool>(), in[3].as<int64_t>(), axes.count};
  for (int k = 0; k < kOperands; ++k) p.data[k] = operands[k] ? operands[k]->data : nullptr;
  p.chunks = ceil_div(p.count, kChunk);
  p.is_double = in[0].dtype == DType::Float64;
  p.rank = dense ? 0 : axes.rank;
  return p;
}

template <template <class...> class Rule>
void update(const Call& call) {
  constexpr size_t kInputsEach = 4 + Rule<Math<float>>::kSlots;
  const Array& settings = call.in[1];
  Group group = {call.in[0].as<double>(), settings.as<double>(), settings.strides[0],
                 static_cast<int>(settings.shape[0] - 1)};
  SmallVector<Parameter, kFewItems> parameters;
  SmallVector<Dimension, 8> dimensions;
  const auto send = [&]<int kItems>(Items<kItems> items) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      items.at[i].parameter = parameters[i];
      items.at[i].parameter.first_dimension += parameters.size();
      group.chunks += parameters[i].chunks;
    }
    for (size_t i = 0; i < dimensions.size(); ++i)
      items.at[parameters.size() + i].dimension = dimensions[i];
    group.parameters = parameters.size();
    launch(update_group<Rule, kItems>, {std::max<int64_t>(group.chunks, 1)}, group, fault(), items);
    group.chunks = 0, parameters.clear(), dimensions.clear();
  };
  const auto used = [&] { return parameters.size() + dimensions.size(); };
  for (size_t first = 2; first < call.in.size(); first += kInputsEach) {
    Axes<kOperands> axes;
    Parameter p = describe(call.in.subspan(first, kInputsEach), axes);
    if (used() + 1 + p.rank > kMostItems) send(Items<kMostItems>());
    p.first_dimension = dimensions.size();
    parameters.push_back(p);
    for (int d = 0; d < p.rank; ++d) {
      dimensions.push_back({axes.sizes[d], {}});
      std::ranges::copy(axes.strides[d], dimensions.back().strides);
    }
  }
  used() > kFewItems ? send(Items<kMostItems>()) : send(Items<kFewItems>());
}

}  // namespace

static const Registration kernels([] {
  register_kernel("sgd", DeviceType::CUDA, {update<Sgd>});
  register_kernel("adam", DeviceType::CUDA, {update<Adam>});
  register_kernel("rmsprop", DeviceType::CUDA, {update<RmsProp>});
  register_kernel("adagrad", DeviceType::CUDA, {update<Adagrad>});
  register_kernel("adadelta", DeviceType::CUDA, {update<Adadelta>});
  register_kernel("adamax", DeviceType::CUDA, {update<Adamax>});
});

}  // namespace mg::cuda
