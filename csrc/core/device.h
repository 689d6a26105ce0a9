#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace mg {

enum class DeviceType : uint8_t { CPU, CUDA };
inline constexpr int kDeviceTypeCount = 2;

struct Device {
  DeviceType type = DeviceType::CPU;
  int8_t index = -1;  // -1 when the name has none

  static Device parse(std::string_view name);
  bool operator==(const Device&) const = default;
  bool is_host() const { return type == DeviceType::CPU; }
  // Numbers the memories: 0 is the host's, which all "cpu:N" share. A GPU needs its index.
  int memory() const { return is_host() ? 0 : 1 + index; }
};

inline constexpr int kMaxGpus = 16;

inline bool same_memory(Device a, Device b) { return a.memory() == b.memory(); }

// Gives "cuda" the index of this thread's current GPU. Raises if the device cannot be used.
Device resolved(Device device);

std::string to_text(Device device);

struct Call;
struct Op;

// A form of weights that a kernel can multiply by as they are.
struct Packing {
  int64_t size;  // in float32
  bool is_winograd;
};

// What the core needs from a device, besides a kernel per operation (see kernel.h).
class Backend {
 public:
  virtual ~Backend() = default;

  // Memory aligned to kAlignment, or null. Only the caching allocator calls these.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* block) = 0;

  // False sends each request to allocate(), exactly, so that a checker sees every overrun.
  virtual bool caches() const { return true; }

  // Changes whenever prepared kernels are no longer the best choice, as with the thread count.
  virtual int64_t configuration() const = 0;

  // For this product or convolution, if it is to be made many times with the same weights.
  virtual Packing packing(const Op&, const Call&) const { return {}; }
};

inline constexpr size_t kAlignment = 64;

void register_host_backend(Backend& backend);

// Raises, saying what is missing, if this build cannot use the device.
Backend& backend_of(Device device);

}  // namespace mg
