#pragma once

#include <functional>

#include "core/op.h"

namespace mg {

// Runs the operation's kernel now, on real tensors. Each thread caches what kernels prepare.
void launch(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs,
            Device device);

// Does work that takes a while. The binding makes it let other Python threads run meanwhile.
inline void (*run_unlocked)(const std::function<void()>& work) = [](const auto& work) { work(); };
// Makes it leave the lock alone: it is released already, or what this thread does must be atomic.
inline constinit thread_local bool leaves_lock_alone = false;

// A sequence of integers that identifies a call, for use in hash maps.
struct Key {
  SmallVector<int64_t, 64> words;

  void add(int64_t word) { words.push_back(word); }
  void add(const void* address) { add(reinterpret_cast<int64_t>(address)); }
  void add(const Layout& layout, DType dtype);  // not the offset
  void add(const Attrs& attrs);

  bool operator==(const Key&) const = default;
  struct Hash {
    size_t operator()(const Key& key) const;
  };
};

// Whether a kernel has nothing to do for these outputs.
bool is_idle(const Op& op, std::span<const Array> outputs);

}  // namespace mg
