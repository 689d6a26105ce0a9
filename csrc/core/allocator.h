#pragma once

#include <cstddef>

#include "core/device.h"

namespace mg {

// Host blocks of any size, aligned to kAlignment. Small ones come from a pool of the calling
// thread, and may be returned on any thread.
void* allocate_object(size_t bytes);
void release_object(void* block, size_t bytes);

// Device memory from the caching allocator. Raises OutOfMemory, with the size.
void* allocate(Device device, size_t bytes);
void release(Device device, void* block, size_t bytes);

struct MemoryUse {
  size_t live = 0;                      // in blocks that the cache has handed out
  size_t cached = 0;                    // kept for reuse
  size_t most_live = 0, most_held = 0;  // since reset_peaks(); the second counts the cache too
};
MemoryUse memory_use(Device device);
void reset_peaks(Device device);
void empty_cache(Device device);

// A block of device memory for the length of a scope.
class Block {
 public:
  Block(Device device, size_t bytes)
      : device_(device), bytes_(bytes), data_(bytes ? allocate(device, bytes) : nullptr) {}
  Block(const Block&) = delete;
  ~Block() {
    if (data_) release(device_, data_, bytes_);
  }
  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  Device device_;
  size_t bytes_;
  void* data_;
};

}  // namespace mg
