#include <cstring>

#include "core/failure.h"
#include "core/kernel.h"

namespace mg::cpu {
namespace {

void check(const Call& call) {
  const int64_t count = call.in[0].numel();
  if (count && std::memchr(call.in[0].data, 0, count)) throw call.attrs.payload_as<Failure>().error;
}

}  // namespace

static const Registration kernels([] { register_kernel("check", DeviceType::CPU, {check}); });

}  // namespace mg::cpu
