#include "cpu/backend.h"

#include <cstdlib>

#include "core/device.h"
#include "cpu/isa.h"
#include "cpu/packed.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  void* allocate(size_t bytes) override {
    void* block = nullptr;
    return posix_memalign(&block, kAlignment, bytes) == 0 ? block : nullptr;
  }
  void release(void* block) override { std::free(block); }
  int64_t configuration() const override { return num_threads(); }
  Packing packing(const Op& op, const Call& call) const override { return packing_for(op, call); }
};

}  // namespace

void initialize() {
  // Both read the environment once, and a bad value must not first surface inside a kernel.
  active_isa();
  num_threads();

  // Never destroyed: tensors may outlive the static objects.
  static Backend& backend = *new CpuBackend;
  register_host_backend(backend);
}

}  // namespace mg::cpu
