#pragma once

#include <algorithm>
#include <span>

#include "core/kernel.h"
#include "cpu/loops.h"

namespace mg::cpu {

// Elements in a tile. A few float32 operands of this size fit in a 32 KB L1 cache together.
inline constexpr int64_t kTileSize = 1024;

// Elements in a task: about 5 us of the cheapest loops, against 1 us to hand the task over.
inline constexpr int64_t kTaskSize = 16 * kTileSize;

// Cuts the common shape of some arrays into two-dimensional tiles, in an order that suits their
// memory. Dimensions that are adjacent in every array count as one.
class Tiling {
 public:
  static constexpr int kMaxOperands = 24;

  // The first array has the full shape, and the others broadcast to it. Their data is not read.
  explicit Tiling(std::span<const Array* const> operands);

  int64_t tiles() const { return tiles_; }
  int64_t tiles_per_task() const { return uint32_t{kTaskSize} / uint32_t(tile_[0] * tile_[1]); }

  // The width of a full tile, and the steps of an operand's blocks.
  int64_t columns() const { return tile_[0]; }
  int64_t step(int operand) const { return steps_[0][operand]; }
  int64_t row_step(int operand) const { return steps_[1][operand]; }

  // Whether an operand must go through a dense buffer, since a Loop cannot take its blocks, or
  // would waste most of its lanes on them.
  bool needs_buffer(int operand) const;

  // Calls body(blocks, rows, columns) for the tiles in [begin, end), with a block per operand.
  template <class Body>
  void for_each(int64_t begin, int64_t end, void* const* data, const Body& body) const {
    int64_t position[kMaxRank];
    int64_t rest = begin;
    for (int d = 0; d < rank_; ++d) {
      position[d] = 0;
      if (rest == 0) continue;
      const int64_t count = (sizes_[d] - 1) / tile_size(d) + 1;
      position[d] = rest % count * tile_size(d);
      rest /= count;
    }
    for (int64_t tile = begin; tile < end; ++tile) {
      Block blocks[kMaxOperands];
      for (int i = 0; i < operands_; ++i) {
        blocks[i] = {static_cast<char*>(data[i]), row_step(i), step(i)};
      }
      for (int d = 0; d < rank_; ++d) {
        if (position[d] == 0) continue;
        for (int i = 0; i < operands_; ++i) blocks[i].data += position[d] * steps_[d][i];
      }
      body(blocks, std::min(tile_[1], sizes_[1] - position[1]),
           std::min(tile_[0], sizes_[0] - position[0]));
      if (tile + 1 == end) break;
      for (int d = 0; d < rank_ && (position[d] += tile_size(d)) >= sizes_[d]; ++d) position[d] = 0;
    }
  }

 private:
  // Dimensions of size 1 are dropped, and more than this many others would overflow the count.
  static constexpr int kMaxRank = 63;

  int64_t tile_size(int d) const { return d < 2 ? tile_[d] : 1; }
  void swap_dimensions(int a, int b);
  void merge_dimensions();
  void choose_tile();

  int operands_;
  int rank_ = 0;  // at least 2; dimension 0 runs along a tile's rows, and 1 down its columns
  int64_t tiles_ = 1;
  int64_t tile_[2] = {1, 1};
  int8_t item_sizes_[kMaxOperands];
  int64_t sizes_[kMaxRank];
  int64_t steps_[kMaxRank][kMaxOperands];  // in bytes
};

// A dense block of `columns` elements a row.
inline Block dense_block(void* data, int64_t item_size, int64_t columns) {
  return {static_cast<char*>(data), columns * item_size, item_size};
}

// Copies between blocks that have any steps and do not partly overlap.
void copy_block(Block to, Block from, int64_t item_size, int64_t rows, int64_t columns);

// The same for arrays of one dtype, in parallel if they are large. `from` broadcasts.
void copy(const Array& to, const Array& from);

}  // namespace mg::cpu
