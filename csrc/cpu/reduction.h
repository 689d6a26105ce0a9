#pragma once

#include <utility>

#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/simd/reduction.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {

// How a reduction of input 0 is cut up. A task reduces one part of `span` outputs. With several
// parts, scratch begins with their totals, as [parts, outputs].
class Split : public Prepared {
 public:
  // Totals that a task holds at a time, in the L1 cache.
  static constexpr int64_t kWidth = 1024;

  // Some outputs that follow each other along kept.inner(), and their totals.
  template <class Total>
  struct Group {
    Total* totals;
    int64_t first, count;    // in the order of `kept`
    int64_t offset, stride;  // in the result
  };

  // The input has elements. With `stages`, reduce() gets copies that are dense and not 16-bit.
  Split(const Call& call, bool stages);

  bool has_dense_tiles() const {
    return stages_ || reduced.inner().strides[0] == 1 || kept.inner().strides[0] == 1;
  }

  // Whether vectors would be mostly empty, unless the input is staged.
  bool has_short_rows() const {
    return reduced.inner().size < kShort && kept.inner().strides[0] != 1;
  }

  // Calls reduce(totals, number of the first output, elements, tile) on all of the input, and then
  // finish(group) once for each output. `combine` joins the totals of parts.
  template <class Total>
  void run(const Call& call, Total start, const auto& reduce, ReduceTile combine,
           const auto& finish) const {
    const int64_t outputs = kept.count(), length = reduced.count();
    Total* const partial = reinterpret_cast<Total*>(call.scratch);
    const auto reduce_part = [&](int64_t part, int64_t begin, int64_t end) {
      const int64_t from = part * part_length_, to = std::min(from + part_length_, length);
      for_each_group(start, begin, end, [&](const Group<Total>& group, int64_t at) {
        reduced.for_each_run(from, to, [&](const auto& offset, int64_t run) {
          char* const x = call.in[0].as<char>() + (at + offset[0]) * item_;
          const ReductionTile tile = {group.count, kept.inner().strides[0], run,
                                      reduced.inner().strides[0]};
          if (!stages_) return reduce(group.totals, group.first, x, tile);
          for_each_staged(x, tile, [&](int64_t i, const void* copy, const ReductionTile& piece) {
            reduce(group.totals + i, group.first + i, copy, piece);
          });
        });
        if (parts_ == 1) return finish(group);
        std::copy_n(group.totals, group.count, partial + part * outputs + group.first);
      });
    };
    if (parts_ == 1 && span_ == outputs) return reduce_part(0, 0, outputs);

    parallel_tasks(ceil_div(outputs, span_) * parts_, num_threads(), [&](int64_t task, int) {
      const int64_t begin = task / parts_ * span_;
      reduce_part(task % parts_, begin, std::min(begin + span_, outputs));
    });
    if (parts_ == 1) return;
    for_each_group(start, 0, outputs, [&](const Group<Total>& group, int64_t) {
      combine(group.totals, partial + group.first, {group.count, 1, parts_, outputs});
      finish(group);
    });
  }

  Axes<2> kept;  // of x and the result
  Axes<1> reduced;

 private:
  void choose_axes(const Array& x, std::span<const int64_t> dims);
  void choose_tasks();

  // Calls body(group, offset in x) for the outputs in [begin, end), with each total at `start`.
  template <class Total>
  void for_each_group(Total start, int64_t begin, int64_t end, const auto& body) const {
    const auto& strides = kept.inner().strides;
    kept.for_each_run(begin, end, [&](Axes<2>::Offsets offsets, int64_t run) {
      for (const int64_t run_end = begin + run; begin < run_end;) {
        alignas(kAlignment) Total totals[kWidth];
        const int64_t count = std::min(kWidth, run_end - begin);
        std::fill_n(totals, count, start);
        body(Group<Total>{totals, begin, count, offsets[1], strides[1]}, offsets[0]);
        begin += count;
        for (int i : {0, 1}) offsets[i] += count * strides[i];
      }
    });
  }

  // Calls body(first output, copy, piece) for pieces of the tile, which fit in the L1 cache.
  [[gnu::noinline]] void for_each_staged(char* x, const ReductionTile& tile,
                                         const auto& body) const {
    constexpr int64_t kRoom = 4096;
    alignas(kAlignment) char buffer[kRoom * sizeof(double)], halves[kRoom * 2];
    const bool along = std::min(tile.count, tile.outputs) < kShort
                           ? tile.count >= tile.outputs
                           : tile.stride <= tile.output_stride;
    const int64_t count = std::min(tile.count, kRoom / (along ? 1 : std::min(tile.outputs, kRow)));
    const int64_t outputs = kRoom / count;
    for (int64_t j = 0; j < tile.count; j += count) {
      for (int64_t i = 0; i < tile.outputs; i += outputs) {
        const int64_t m = std::min(outputs, tile.outputs - i), n = std::min(count, tile.count - j);
        Block from = {x + (i * tile.output_stride + j * tile.stride) * item_,
                      tile.output_stride * item_, tile.stride * item_};
        if (!along) std::swap(from.row_step, from.step);
        const int64_t rows = along ? m : n, columns = along ? n : m;
        if (!widen_ || from.step != item_) {
          const Block dense = dense_block(widen_ ? halves : buffer, item_, columns);
          copy_block(dense, std::exchange(from, dense), item_, rows, columns);
        }
        const Block blocks[] = {dense_block(buffer, sizeof(float), columns), from};
        if (widen_) widen_(blocks, rows, columns);
        body(i, buffer, along ? ReductionTile{m, n, n, 1} : ReductionTile{m, 1, n, m});
      }
    }
  }

  static constexpr int64_t kShort = 8;
  // A staged piece takes whole cache lines of this many neighbouring outputs.
  static constexpr int64_t kRow = 128;

  int64_t span_ = 1, part_length_ = 1, parts_ = 1;
  int64_t item_;
  bool stages_;
  Loop widen_ = nullptr;  // for 16-bit floats
};

}  // namespace mg::cpu
