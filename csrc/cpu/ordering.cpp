#include <cstring>
#include <numeric>

#include "core/kernel.h"
#include "core/sort_key.h"
#include "cpu/axes.h"
#include "cpu/thread_pool.h"

// Kernels that reverse, sort or search along a dimension.
namespace mg::cpu {
namespace {

// Elements per task, which each kernel scales by what an element costs it.
constexpr int64_t kGrain = 1 << 13;

void flip(const Call& call) {
  const Array &x = call.in[0], &out = call.out[0];
  Axes<1> axes;
  int64_t start = 0;
  for (int d = x.rank() - 1; d >= 0; --d) {
    const bool flipped = std::ranges::count(call.attrs[kFlip.dims], d);
    if (flipped) start += (x.shape[d] - 1) * x.strides[d];
    axes.add(x.shape[d], {flipped ? -x.strides[d] : x.strides[d]});
  }
  const auto copy_run = dispatch(is_half(x.dtype) ? DType::Int16 : x.dtype, []<class T>() {
    return +[](void* target, const void* source, int64_t step, int64_t count, int64_t ahead) {
      T* __restrict to = static_cast<T*>(target);
      const T* __restrict from = static_cast<const T*>(source);
      if (step == 1) return void(std::copy_n(from, count, to));
      constexpr int64_t kBlock = 16 / sizeof(T);  // one vector, so that -O2 makes it a shuffle
      int64_t i = 0;
      const auto reverse_block = [&]() __attribute__((always_inline)) {
        T block[kBlock];
        std::memcpy(block, from - i - (kBlock - 1), sizeof block);
#pragma GCC unroll 16
        for (int64_t j = 0; j < kBlock; ++j) to[i + j] = block[kBlock - 1 - j];
        i += kBlock;
      };
      while (step == -1 && i + 4 * kBlock <= count) {
        // The processor's own prefetching is poor at rows that are read backwards.
        __builtin_prefetch(from - i + ahead);
        __builtin_prefetch(to + i + 2048 / sizeof(T));
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) reverse_block();
      }
      while (step == -1 && i + kBlock <= count) reverse_block();
      for (; i < count; ++i) to[i] = from[i * step];
    };
  });
  const int64_t item = item_size(x.dtype);
  parallel_for(axes.count(), 4 * kGrain, [&](int64_t begin, int64_t end) {
    int64_t previous = INT64_MAX;
    axes.for_each_run(begin, end, [&](const auto& at, int64_t run) {
      // The next run is likely as far away as the last. A first one looks ahead within itself.
      const int64_t ahead = previous == INT64_MAX ? -2048 / item : at[0] - previous;
      previous = at[0];
      copy_run(out.as<char>() + begin * item, x.as<char>() + (start + at[0]) * item,
               axes.inner().strides[0], run, ahead);
      begin += run;
    });
  });
}

template <class T>
void load_entries(Entry* to, const void* x, int64_t offset, int64_t stride, int64_t count,
                  bool descending) {
  const T* line = static_cast<const T*>(x) + offset;
  const int64_t flip = -int64_t{descending};
  for (int64_t j = 0; j < count; ++j) to[j] = {sort_key(line[j * stride]) ^ flip, j};
}

// Up to kShortLine, comparing all pairs without a branch beats sorting with mispredicted ones.
// From kLongLine, a pass over the line takes longer than one over the buckets of a radix sort.
constexpr int64_t kShortLine = 32, kLongLine = 256;

// Sorts by one byte after another, skipping those in which all keys agree. Returns the buffer that
// holds the result.
Entry* radix_sort(Entry* entries, Entry* spare, int64_t length) {
  const uint64_t least = std::min_element(entries, entries + length)->key;
  uint64_t varying = 0;
  for (int64_t j = 0; j < length; ++j) varying |= entries[j].key - least;
  for (int shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift & 255) == 0) continue;
    const auto digit = [&](const Entry& entry) { return (entry.key - least) >> shift & 255; };
    int64_t starts[256] = {};
    for (int64_t j = 0; j < length; ++j) ++starts[digit(entries[j])];
    std::exclusive_scan(starts, starts + 256, starts, int64_t{0});
    for (int64_t j = 0; j < length; ++j) spare[starts[digit(entries[j])]++] = entries[j];
    std::swap(entries, spare);
  }
  return entries;
}

// Puts the entries of the ranks from `first` to `end` in their places.
const Entry* sort_ranks(Entry* entries, int64_t length, int64_t first, int64_t end) {
  if (end <= length / 64) {  // a heap is quickest while it rejects most elements at a glance
    std::partial_sort(entries, entries + end, entries + length);
  } else if (length >= kLongLine && end - first > length / 4) {
    return radix_sort(entries, entries + length, length);
  } else {
    std::nth_element(entries, entries + end - 1, entries + length);
    if (end - first > 1) std::sort(entries, entries + end - 1);
  }
  return entries;
}

// Short lines are sorted this many at a time, side by side.
constexpr int64_t kWidth = 16;

// Each worker has scratch for a line twice over, or for kWidth short ones.
struct Sorting : Prepared {
  int64_t lines_per_task = 1, tasks = 0, room = 0;
  int workers = 1;
};

std::shared_ptr<const Prepared> prepare_argsort(const Call& call) {
  auto s = std::make_shared<Sorting>();
  if (call.out[0].numel() == 0) return s;
  const int64_t length = call.in[0].shape[call.attrs[kAlong.dim]];
  s->lines_per_task = ceil_div(kGrain / 4, length);
  s->tasks = ceil_div(call.in[0].numel() / length, s->lines_per_task);
  s->workers = std::min<int64_t>(s->tasks, num_threads());
  if (__builtin_mul_overflow(length, length <= kShortLine ? kWidth : 2, &s->room) ||
      __builtin_mul_overflow(s->room, s->workers * sizeof(Entry), &s->scratch_bytes)) {
    throw std::bad_alloc();  // an expanded input can be this long
  }
  return s;
}

void argsort(const Call& call) {
  const Sorting& s = call.prepared_as<Sorting>();
  const Array &x = call.in[0], &out = call.out[0];
  const int64_t dim = call.attrs[kAlong.dim], length = x.shape[dim];
  const int64_t first = call.attrs[kArgsort.first].value(), count = out.shape[dim],
                step = out.strides[dim];
  const auto load = dispatch(x.dtype, []<class T>() { return load_entries<T>; });
  const bool descending = call.attrs[kArgsort.descending];
  const Axes<2> lines = lines_along(dim, out, x);
  const auto across = lines.inner().strides;

  const auto sort_line = [&](Entry* entries, int64_t* to, int64_t from) {
    load(entries, x.data, from, x.strides[dim], length, descending);
    const Entry* sorted = sort_ranks(entries, length, first, first + count) + first;
    for (int64_t j = 0; j < count; ++j) to[j * step] = sorted[j].position;
  };
  // The inner loops run across the lines, which may have only two or three elements each.
  const auto sort_short_lines = [&](Entry* entries, int64_t* to, int64_t from, int64_t width) {
    uint8_t ranks[kShortLine][kWidth] = {};
    for (int64_t j = 0; j < length; ++j) {
      Entry* const newest = entries + j * kWidth;
      load(newest, x.data, from + j * x.strides[dim], across[1], width, descending);
      for (int64_t k = 0; k < j; ++k) {
        for (int64_t i = 0; i < width; ++i) {
          const bool before = newest[i].key < entries[k * kWidth + i].key;
          ranks[k][i] += before;
          ranks[j][i] += !before;
        }
      }
    }
    uint8_t order[kShortLine][kWidth];
    for (int64_t j = 0; j < length; ++j) {
      for (int64_t i = 0; i < width; ++i) order[ranks[j][i]][i] = j;
    }
    for (int64_t j = 0, next = across[0]; j < count; ++j, to += step) {
      for (int64_t i = 0; i < width; ++i) to[i * next] = order[first + j][i];
    }
  };
  parallel_tasks(s.tasks, s.workers, [&](int64_t task, int worker) {
    Entry* entries = reinterpret_cast<Entry*>(call.scratch) + worker * s.room;
    const int64_t begin = task * s.lines_per_task;
    const int64_t end = std::min(begin + s.lines_per_task, lines.count());
    lines.for_each_run(begin, end, [&](const auto& at, int64_t run) {
      for (int64_t i = 0; i < run; i += length <= kShortLine ? kWidth : 1) {
        int64_t *to = out.as<int64_t>() + at[0] + i * across[0], from = at[1] + i * across[1];
        length <= kShortLine ? sort_short_lines(entries, to, from, std::min(kWidth, run - i))
                             : sort_line(entries, to, from);
      }
    });
  });
}

template <class T>
int64_t key_at(const void* data, int64_t offset) {
  return sort_key(static_cast<const T*>(data)[offset]);
}

void searchsorted(const Call& call) {
  const Array &sorted = call.in[0], &values = call.in[1];
  const int64_t last = sorted.rank() - 1;
  const bool after_equals = call.attrs[kSearch.right];
  const auto key = dispatch(sorted.dtype, []<class T>() { return key_at<T>; });
  Axes<2> places;  // of each value's row, and of the value
  for (int d = last; d >= 0; --d) {
    places.add(values.shape[d], {d == last ? 0 : sorted.strides[d], values.strides[d]});
  }
  parallel_for(places.count(), kGrain / 8, [&](int64_t begin, int64_t end) {
    int64_t* out = call.out[0].as<int64_t>() + begin;
    places.for_each_run(begin, end, [&](const auto& at, int64_t run) {
      for (int64_t i = 0; i < run; ++i) {
        const int64_t row = at[0] + i * places.inner().strides[0];
        const int64_t wanted = key(values.data, at[1] + i * places.inner().strides[1]);
        *out++ = partition_point(sorted.shape[last], [&](int64_t j) {
          const int64_t found = key(sorted.data, row + j * sorted.strides[last]);
          return after_equals ? found <= wanted : found < wanted;
        });
      }
    });
  });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("flip", DeviceType::CPU, {flip, nullptr, kAllDTypes});
  register_kernel("argsort", DeviceType::CPU, {argsort, prepare_argsort});
  register_kernel("searchsorted", DeviceType::CPU, {searchsorted});
});

}  // namespace mg::cpu
