#pragma once

#include "cuda/launch.h"
#include "cuda/pointer.h"

// A block's product of two panels, through shared memory into registers.
//
// A panel is kTile lines of an operand: rows of the left one, or columns of the right one. Steps go
// along the depth. An operand is any small object that has what Matrix has. It locates lines and
// steps separately, so that a thread works each out once for several elements.
namespace mg::cuda {

// A block is a square of threads. Each has four lines of each panel, which are kSide apart.
inline constexpr int kSide = 16, kTile = 4 * kSide;
static_assert(kSide * kSide == kBlock);

// Takes the innermost coordinate off a position.
__device__ inline int64_t take(int64_t& position, int64_t size) {
  const int64_t whole = position;
  position = uint64_t(whole) / uint64_t(size);
  return whole - position * size;
}

template <class T>
struct Matrix {
  Pointer<T> data;
  int64_t line_stride, step_stride;

  // Whether neighbouring threads should take neighbouring steps, rather than lines.
  __host__ __device__ bool along_depth() const {
    return step_stride <= line_stride || !line_stride;
  }
  __device__ int64_t line(int64_t /* batch */, int64_t i) const { return i * line_stride; }
  __device__ int64_t step(int64_t k) const { return k * step_stride; }
  __device__ T operator()(int64_t line, int64_t step) const { return data[line + step]; }
};

template <class T>
struct alignas(16) Quad {
  T at[4];

  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }
};

// A thread's place in the square.
struct Seat {
  __device__ explicit Seat(bool along_depth)
      : line(along_depth ? threadIdx.x / kSide : threadIdx.x % kSide),
        step(along_depth ? threadIdx.x % kSide : threadIdx.x / kSide) {}

  int line, step;
};

// What one thread fetches of a panel. Past the operand's `count` lines it repeats the last.
template <class Operand>
struct Panel {
  using T = typename decltype(Operand::data)::Value;

  __device__ Panel(const Operand& operand, int64_t batch, int64_t first, int64_t count)
      : operand(operand), seat(operand.along_depth()) {
    for (int i = 0; i < 4; ++i)
      lines[i] = operand.line(batch, std::min(first + seat.line + i * kSide, count - 1));
  }

  __device__ Quad<T> fetch(int64_t first, int64_t end) const {
    Quad<T> quad = {};
    if (first + seat.step >= end) return quad;
    const auto step = operand.step(first + seat.step);
    for (int i = 0; i < 4; ++i) quad[i] = operand(lines[i], step);
    return quad;
  }

  const Operand& operand;
  Seat seat;
  decltype(operand.line(0, 0)) lines[4];
};

// One thread's part of a result: at[j][i] is in row(i) and column(j).
template <class T>
struct Tile {
  // Two panels, twice, so that one barrier a round is enough. The padding spreads the banks.
  using Stage = Quad<T>[2][kSide][kSide + 1];
  static constexpr size_t kSharedBytes = 2 * sizeof(Stage);

  __device__ int row(int i) const { return seat.line + i * kSide; }
  __device__ int column(int j) const { return seat.step + j * kSide; }

  // Adds the product over the steps from `begin` to `end`, for at least the first `rows`.
  template <class Left, class Right>
  __device__ void add(const Left& left, const Right& right, int64_t rows, int64_t begin,
                      int64_t end) {
    Quad<T> next_left = left.fetch(begin, end), next_right = right.fetch(begin, end);
    for (int turn = 0; begin < end; turn ^= 1) {
      Stage& stage = shared<Stage>()[turn];
      stage[0][left.seat.step][left.seat.line] = next_left;
      stage[1][right.seat.step][right.seat.line] = next_right;
      __syncthreads();
      begin += kSide;
      next_left = left.fetch(begin, end), next_right = right.fetch(begin, end);
      if (row(0) >= rows) continue;
#pragma unroll
      for (int k = 0; k < kSide; ++k) {
        const Quad<T> a = stage[0][k][seat.line], b = stage[1][k][seat.step];
        for (int j = 0; j < 4; ++j) {
          for (int i = 0; i < 4; ++i) at[j][i] += a[i] * b[j];
        }
      }
    }
    __syncthreads();
  }

  // A tile is also a panel, whose steps are its columns if they begin at a multiple of kTile. It
  // selects rather than indexes, to stay in registers.
  __device__ Quad<T> fetch(int64_t first, int64_t) const {
    const int j = first % kTile / kSide;
    Quad<T> quad;
    for (int i = 0; i < 4; ++i) {
      const T a = at[0][i], b = at[1][i], c = at[2][i], d = at[3][i];
      quad[i] = j == 0 ? a : j == 1 ? b : j == 2 ? c : d;
    }
    return quad;
  }

  Seat seat = Seat(true);
  Quad<T> at[4] = {};
};

}  // namespace mg::cuda
