#pragma once

#include "core/op.h"

namespace mg {

// Runs the operation's kernel now, on real tensors. Each thread caches what kernels prepare.
void launch(const Op& op, const Inputs& inputs, const Attrs& attrs, const Tensors& outputs,
            Device device);

// A sequence of integers that identifies a call, for use in hash maps.
struct Key {
  SmallVector<int64_t, 48> words;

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
