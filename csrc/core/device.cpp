#include "core/device.h"

#include <charconv>

#include "core/error.h"

namespace mg {
namespace {

constexpr std::string_view kNames[kDeviceTypeCount] = {"cpu", "cuda"};
Backend* backends[kDeviceTypeCount];

}  // namespace

Device Device::parse(std::string_view name) {
  const size_t colon = name.find(':');
  for (int type = 0; type < kDeviceTypeCount; ++type) {
    if (name.substr(0, colon) != kNames[type]) continue;
    Device device{static_cast<DeviceType>(type)};
    if (colon == name.npos) return device;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + colon + 1, end, device.index);
    if (parsed.ec == std::errc() && parsed.ptr == end && device.index >= 0) return device;
  }
  fail("device: expected 'cpu', 'cuda' or 'cuda:N', got '", name, "'");
}

std::string to_text(Device device) {
  const std::string_view name = kNames[static_cast<int>(device.type)];
  return device.index < 0 ? std::string(name) : concat(name, ":", device.index);
}

void register_backend(DeviceType type, Backend& backend) {
  backends[static_cast<int>(type)] = &backend;
}

Backend& backend_of(Device device) {
  Backend* backend = backends[static_cast<int>(device.type)];
  if (!backend) fail("device '", device, "' is not available: this build has no back end for it");
  return *backend;
}

}  // namespace mg
