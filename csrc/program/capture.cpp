#include "program/capture.h"

namespace mg {

void Capture::run(std::span<std::byte* const> slots, const Launches& launches) {
  // The first run loads kernels and libraries, which a capture must not do.
  if (!std::exchange(is_warm_, true)) {
    for (const Use& use : uses_) places_.push_back({slots[use.slot]});
    return launches(slots);
  }

  SmallVector<Copy, 16> in, out;
  for (size_t i = 0; i < uses_.size(); ++i) {
    const Use& use = uses_[i];
    Place& place = places_[i];
    if (!place.block && place.address != slots[use.slot]) {
      graph_ = {};
      if (++place.moves > 1) place.block = std::make_unique<Block>(device_, use.bytes);
      place.address = place.block ? place.block->data() : slots[use.slot];
    }
    if (place.block && use.read) in.push_back({place.address, slots[use.slot], use.bytes});
    if (place.block && use.written) out.push_back({slots[use.slot], place.address, use.bytes});
  }

  Gpu& gpu = gpu_of(device_);
  if (!graph_) {
    std::vector<std::byte*> frozen(slots.begin(), slots.end());
    for (size_t i = 0; i < uses_.size(); ++i) frozen[uses_[i].slot] = places_[i].address;
    graph_ = gpu.capture([&] { launches(frozen); });
  }
  gpu.copy(in);
  graph_();
  gpu.copy(out);
}

}  // namespace mg
