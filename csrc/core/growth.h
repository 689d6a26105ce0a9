#pragma once

#include <mutex>

#include "core/tensor.h"

namespace mg {

// A tensor that grows by `cat`, as a cache of keys does, is not copied each time. Its results are
// contiguous like any other, but their storage is *deferred*: the elements lie at the start of some
// roomy rows, which earlier and later results share, and where they never change. Kernels read them
// there. Whatever asks for the storage's own memory, as a write does, has it made then.
struct Room {
  Ref<Storage> memory;
  int64_t rows, pitch;          // in elements
  std::atomic<int64_t> filled;  // of each row: only a result of this length may grow in place
};

struct Deferred {
  std::shared_ptr<Room> get() {
    const std::lock_guard lock(mutex);
    return room;
  }

  std::mutex mutex;
  std::shared_ptr<Room> room;  // null once the storage has its own memory
  int64_t length;              // of each row
  int64_t item_size;
};

// The same elements in their room, for reading. It is `x` unless that is deferred and can be found
// there.
Tensor in_room(const Tensor& x);

}  // namespace mg
