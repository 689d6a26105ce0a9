#pragma once

#include "cpu/wanted.h"

namespace mg::cpu::MINIGRAD_ISA {

// Fetches what is wanted into L2, in so many even steps.
class Fetching {
 public:
  Fetching(Wanted* wanted, int64_t steps) : wanted_(wanted) {
    for (int i = 0; wanted && steps > 0 && i < wanted->count; ++i)
      per_step_ += wanted->parts[i].count * ((wanted->parts[i].bytes + 63) & -64) / steps + 1;
  }

  void step() const {
    for (int64_t left = per_step_; left > 0 && wanted_->count > 0;) {
      Wanted::Rows& part = wanted_->parts[wanted_->count - 1];
      int64_t at = wanted_->done;
      const int64_t end = at + left < part.bytes ? at + left : part.bytes;
      for (; at < end; at += 64, left -= 64) __builtin_prefetch(part.start + at, 0, 2);
      if ((wanted_->done = at) < part.bytes) return;
      part.start += part.stride, wanted_->done = 0, wanted_->count -= --part.count == 0;
    }
  }

 private:
  Wanted* wanted_;
  int64_t per_step_ = 0;
};

}  // namespace mg::cpu::MINIGRAD_ISA
