#include "core/launch.h"

#include <bit>
#include <unordered_map>

#include "core/profile.h"

namespace mg {
namespace {

// A model has a few dozen distinct calls that prepare; the tables of one convolution take up to a
// few hundred kilobytes.
constexpr size_t kMaxPrepared = 512;
// The quickest kernel takes some microseconds for this many, which hides the cost of unlocking.
constexpr int64_t kUnlockedElements = 1 << 16;

std::shared_ptr<const Prepared> prepared_for(const Kernel& kernel, const Call& call,
                                             Device device) {
  thread_local std::unordered_map<Key, std::shared_ptr<const Prepared>, Key::Hash> own;
  auto& cache = own;  // each mention of a thread's own variable is a call
  Key key;
  key.add(&kernel);
  key.add(backend_of(device).configuration());
  key.add(device.memory());
  key.add(call.attrs);
  for (std::span<const Array> arrays : {call.in, call.out}) {
    for (const Array& array : arrays) {
      key.add(array.defined ? array.rank() * kDTypeCount + static_cast<int>(array.dtype) : -1);
      key.words.append(array.shape);
      key.words.append(array.strides);
    }
  }
  if (const auto found = cache.find(key); found != cache.end()) return found->second;
  if (cache.size() == kMaxPrepared) cache.clear();
  auto prepared = kernel.prepare(call);
  return cache[std::move(key)] = std::move(prepared);
}

void prepare_and_run(const Op& op, std::span<const Array> arrays, size_t inputs, const Attrs& attrs,
                     Device device) {
  Call call{arrays.first(inputs), arrays.subspan(inputs), attrs, nullptr, nullptr, device};
  const Kernel& kernel = kernel_of(op, call);
  call.row = kernel.row;
  if (is_idle(op, call.out)) return;
  if (!kernel.prepare) return run_kernel(op, kernel.run, call);

  const std::shared_ptr<const Prepared> prepared = prepared_for(kernel, call, device);
  const Block scratch(device, prepared ? prepared->scratch_bytes : 0);
  call.prepared = prepared.get();
  call.scratch = scratch.data();
  run_kernel(op, kernel.run, call);
}

}  // namespace

void Key::add(const Layout& layout, DType dtype) {
  add(layout.rank() * kDTypeCount + static_cast<int>(dtype));
  words.append(layout.sizes());
  words.append(layout.strides);
}

void Key::add(const Attrs& attrs) {
  add(static_cast<int64_t>(attrs.ints.size()) * kDTypeCount + static_cast<int>(attrs.dtype));
  words.append(as_ints(attrs.ints));
  add(attrs.payload.get());
  add(attrs.device.memory());
  for (const Scalar& scalar : attrs.scalars) {
    add(static_cast<int64_t>(scalar.dtype()));
    add(scalar.bits());
  }
}

size_t Key::Hash::operator()(const Key& key) const {
  uint64_t hash = 0;
  // No product waits for the one before.
  for (int64_t word : key.words) hash = std::rotl(hash, 7) + uint64_t(word) * 0x9E3779B97F4A7C15;
  return hash;
}

bool is_idle(const Op& op, std::span<const Array> outputs) {
  return !outputs.empty() && !op.is(kCanFail) &&
         std::ranges::all_of(outputs, [](const Array& array) { return array.numel() == 0; });
}

void launch(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs,
            Device device) {
  SmallVector<Array, 8> arrays;
  int64_t elements = 0;
  arrays.reserve(inputs.size() + outputs.size());
  const auto add = [&](const Tensor& x) {
    Array& array = arrays.emplace_back();  // a copy of a fresh one would wait for its stores
    if (x) array = x->array(), elements = std::max(elements, array.numel());
  };
  for (const Tensor& input : inputs) add(input);
  for (const Tensor& output : outputs) add(output);
  // A transfer may wait for all that the device has queued.
  if (elements < kUnlockedElements && !op.is(kAnyDevices))
    return prepare_and_run(op, arrays, inputs.size(), attrs, device);

  // Another thread may give a tensor other memory meanwhile, so the kernel gets handles of its own.
  Tensors held;
  for (const Tensor& input : inputs) held.push_back(input ? alias(input) : input);
  for (const Tensor& output : outputs) held.push_back(alias(output));
  for (size_t i = 0; i < held.size(); ++i) arrays[i] = held[i] ? held[i]->array() : Array();
  run_unlocked([&] { prepare_and_run(op, arrays, inputs.size(), attrs, device); });
}

}  // namespace mg
