#include <bit>

#include "core/kernel.h"
#include "cpu/axes.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Elements per task: about 10 us of a scan.
constexpr int64_t kGrain = 1 << 13;
// A scan takes kDepth steps on each of kWidth lines in turn, so that it uses whole cache lines
// whichever way the lines run.
constexpr int64_t kWidth = 16, kDepth = 32;

// The starts of the lines that run along `dim`.
template <class... Arrays>
Axes<1 + sizeof...(Arrays)> lines_along(int64_t dim, const Array& first, const Arrays&... others) {
  Axes<1 + sizeof...(Arrays)> lines;
  for (int d = first.rank() - 1; d >= 0; --d) {
    if (d != dim) lines.add(first.shape[d], {first.strides[d], others.strides[d]...});
  }
  return lines;
}

// Floats accumulate in double, and integers as unsigned ones, which wrap around.
template <class T, class Total>
void scan_as(const Call& call) {
  const bool multiplies = call.in[0].defined, adds = call.in[1].defined;
  const Array &out = call.out[0], &factors = call.in[!multiplies], &terms = call.in[adds];
  const int64_t dim = call.attrs.integer(0), length = out.shape[dim];
  const bool reverse = call.attrs.integer(1);
  const Axes<3> lines = lines_along(dim, out, factors, terms);
  const auto across = lines.inner().strides;

  const auto advance = [&](const Axes<3>::Offsets& at, int64_t line, int64_t from, Total total) {
    const int64_t first = reverse ? length - 1 - from : from, sign = reverse ? -1 : 1;
    const int64_t y_step = out.strides[dim], a_step = factors.strides[dim],
                  b_step = terms.strides[dim];
    T* y = out.as<T>() + at[0] + line * across[0] + first * y_step;
    const T* a = factors.as<T>() + at[1] + line * across[1] + first * a_step;
    const T* b = terms.as<T>() + at[2] + line * across[2] + first * b_step;
    for (int64_t j = 0, end = sign * std::min(kDepth, length - from); j != end; j += sign) {
      if (multiplies) total *= a[j * a_step];
      if (adds) total += b[j * b_step];
      y[j * y_step] = static_cast<T>(total);
    }
    return total;
  };
  const auto scan_run = [&](const Axes<3>::Offsets& at, int64_t run) {
    for (int64_t first = 0; first < run; first += kWidth) {
      Total totals[kWidth];
      std::fill_n(totals, kWidth, call.attrs.integer(2));
      for (int64_t from = 0; from < length; from += kDepth) {
        for (int64_t i = 0; i < std::min(kWidth, run - first); ++i) {
          totals[i] = advance(at, first + i, from, totals[i]);
        }
      }
    }
  };
  parallel_for(lines.count(), std::max(kWidth, kGrain / length),
               [&](int64_t begin, int64_t end) { lines.for_each_run(begin, end, scan_run); });
}

void scan(const Call& call) {
  if (call.out[0].dtype == DType::Int64) return scan_as<int64_t, uint64_t>(call);
  dispatch_floating(call.out[0].dtype, [&]<class T>() { scan_as<T, double>(call); });
}

// An integer that orders as the value does, so that one sort serves all dtypes. The two zeros are
// equal, and NaN is largest.
template <class T>
int64_t key_of(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    const int64_t bits = std::bit_cast<int64_t>(value + 0.0);
    return value != value ? INT64_MAX : bits ^ ((bits >> 63) & INT64_MAX);
  } else {
    return value;
  }
}

// Positions break ties, which makes any sort stable.
struct Entry {
  int64_t key, position;

  bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

template <class T>
void load_entries(Entry* to, const Array& x, int64_t offset, int64_t dim, bool descending) {
  const T* line = x.as<T>() + offset;
  const int64_t length = x.shape[dim], stride = x.strides[dim], flip = -int64_t{descending};
  for (int64_t j = 0; j < length; ++j) to[j] = {key_of(line[j * stride]) ^ flip, j};
}

// Up to this length, comparing all pairs without a branch beats sorting with mispredicted ones.
constexpr int64_t kShortLine = 32;

void order_by_counting(int64_t* to, int64_t stride, int64_t count, const Entry* entries,
                       int64_t length) {
  int64_t order[kShortLine];
  for (int64_t j = 0; j < length; ++j) {
    int64_t rank = 0;
    for (int64_t k = 0; k < j; ++k) rank += entries[k].key <= entries[j].key;
    for (int64_t k = j + 1; k < length; ++k) rank += entries[k].key < entries[j].key;
    order[rank] = j;
  }
  for (int64_t j = 0; j < count; ++j) to[j * stride] = order[j];
}

// Each worker has scratch for one line.
struct Sorting : Prepared {
  int64_t lines_per_task = 1, tasks = 0;
  int workers = 1;
};

std::shared_ptr<const Prepared> prepare_argsort(const Call& call) {
  auto s = std::make_shared<Sorting>();
  if (call.out[0].numel() == 0) return s;
  const int64_t length = call.in[0].shape[call.attrs.integer(0)];
  s->lines_per_task = ceil_div(kGrain / 4, length);
  s->tasks = ceil_div(call.in[0].numel() / length, s->lines_per_task);
  s->workers = std::min<int64_t>(s->tasks, num_threads());
  if (__builtin_mul_overflow(length, s->workers * sizeof(Entry), &s->scratch_bytes)) {
    throw std::bad_alloc();  // an expanded input can be this long
  }
  return s;
}

void argsort(const Call& call) {
  const Sorting& s = call.prepared_as<Sorting>();
  const Array &x = call.in[0], &out = call.out[0];
  const int64_t dim = call.attrs.integer(0), length = x.shape[dim], count = out.shape[dim];
  const auto load = dispatch(x.dtype, []<class T>() { return load_entries<T>; });
  const bool descending = call.attrs.integer(1);
  const Axes<2> lines = lines_along(dim, out, x);

  parallel_tasks(s.tasks, s.workers, [&](int64_t task, int worker) {
    Entry* entries = reinterpret_cast<Entry*>(call.scratch) + worker * length;
    const int64_t begin = task * s.lines_per_task;
    const int64_t end = std::min(begin + s.lines_per_task, lines.count());
    lines.for_each_run(begin, end, [&](const auto& at, int64_t run) {
      for (int64_t i = 0; i < run; ++i) {
        load(entries, x, at[1] + i * lines.inner().strides[1], dim, descending);
        int64_t* to = out.as<int64_t>() + at[0] + i * lines.inner().strides[0];
        if (length <= kShortLine) {
          order_by_counting(to, out.strides[dim], count, entries, length);
          continue;
        }
        // A heap is quickest while it rejects most elements at a glance.
        if (count <= length / 64) {
          std::partial_sort(entries, entries + count, entries + length);
        } else {
          std::nth_element(entries, entries + count, entries + length);
          std::sort(entries, entries + count);
        }
        for (int64_t j = 0; j < count; ++j) to[j * out.strides[dim]] = entries[j].position;
      }
    });
  });
}

template <class T>
int64_t key_at(const void* data, int64_t offset) {
  return key_of(static_cast<const T*>(data)[offset]);
}

void searchsorted(const Call& call) {
  const Array &sorted = call.in[0], &values = call.in[1];
  const int64_t last = sorted.rank() - 1;
  const bool after_equals = call.attrs.integer(0);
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
        int64_t low = 0;
        for (int64_t high = sorted.shape[last]; low < high;) {
          const int64_t middle = low + (high - low) / 2;
          const int64_t found = key(sorted.data, row + middle * sorted.strides[last]);
          (after_equals ? found <= wanted : found < wanted) ? low = middle + 1 : high = middle;
        }
        *out++ = low;
      }
    });
  });
}

}  // namespace

void register_ordering_kernels() {
  register_kernel("scan", DeviceType::CPU, {scan});
  register_kernel("argsort", DeviceType::CPU, {argsort, prepare_argsort});
  register_kernel("searchsorted", DeviceType::CPU, {searchsorted});
}

}  // namespace mg::cpu
