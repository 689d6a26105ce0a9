#include "cpu/blocked.h"
#include "cpu/elementwise.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// Both directions run the elementwise loops on one tile of the state at a time. The backward one
// computes the gates again.
template <class T>
void lstm_tile(const Call& call, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  const auto loop = [dtype = call.in[0].dtype](const char* name) {
    return find_loop(name, dtype, dtype);
  };
  static const Loop add = loop("add"), mul = loop("mul"), sigmoid = loop("sigmoid"),
                    tanh = loop("tanh"), sigmoid_backward = loop("sigmoid_backward"),
                    tanh_backward = loop("tanh_backward");
  const auto run = [&](Loop function, auto... operands) {
    const Block blocks[] = {operands...};
    const bool flat = ((operands.row_step == operands.step * columns) && ...);
    function(blocks, flat ? 1 : rows, flat ? rows * columns : columns);
    return blocks[0];
  };
  alignas(kAlignment) T buffers[8][kTileSize];
  const auto buffer = [&](int i) { return dense_block(buffers[i], sizeof(T), columns); };
  // A matrix has its parts side by side, and a stack one after the other.
  const auto part = [&](const Array& x, int i) {
    const int64_t down = x.strides[x.rank() - 2], across = x.strides.back();
    const int64_t start = i * (x.rank() == 2 ? call.in[2].shape[1] * across : x.strides[0]);
    return Block{reinterpret_cast<char*>(x.as<T>() + start + row * down + column * across),
                 down * int64_t{sizeof(T)},
                 columns > 1 ? across * int64_t{sizeof(T)} : int64_t{sizeof(T)}};
  };
  const auto read = [&](const Array& x, int i, Block spare) {
    const Block block = part(x, i);
    if (block.step <= spare.step) return block;
    copy_block(spare, block, sizeof(T), rows, columns);
    return spare;
  };
  const Block a = buffer(4), b = buffer(5);
  const auto gate = [&](int i) {
    run(add, a, read(call.in[0], i, a), read(call.in[1], i, b));
    return run(i == 2 ? tanh : sigmoid, buffer(i), a);
  };

  const Block admit = gate(0), keep = gate(1), news = gate(2), emit = gate(3);
  const Block cell = read(call.in[2], 0, buffer(6)), shown = buffer(7);
  const Array& out = call.out[0];
  const bool forward = call.in.size() == 3;
  run(tanh, shown,
      run(add, forward ? part(out, 1) : a, run(mul, a, keep, cell), run(mul, b, admit, news)));
  if (forward) return void(run(mul, part(out, 0), emit, shown));

  const Block of_hidden = read(call.in[3], 0, b);
  run(sigmoid_backward, part(out, 3), run(mul, a, of_hidden, shown), emit);
  run(tanh_backward, a, run(mul, a, of_hidden, emit), shown);
  const Block total = run(add, b, a, read(call.in[3], 1, b));
  run(sigmoid_backward, part(out, 0), run(mul, a, total, news), admit);
  run(sigmoid_backward, part(out, 1), run(mul, a, total, cell), keep);
  run(tanh_backward, part(out, 2), run(mul, a, total, admit), news);
  run(mul, part(call.out[1], 0), total, keep);
}

void lstm_cell(const Call& call) {
  const int64_t rows = call.in[2].shape[0], columns = call.in[2].shape[1];
  const int64_t width = std::min(columns, kTileSize);
  const auto tile = call.in[2].dtype == DType::Float32 ? lstm_tile<float> : lstm_tile<double>;
  parallel_for(rows, kTileSize / width, [&](int64_t begin, int64_t end) {
    for (int64_t column = 0; column < columns; column += width) {
      tile(call, begin, column, end - begin, std::min(width, columns - column));
    }
  });
}

}  // namespace

static const Registration kernels([] {
  register_widening("lstm_cell", {lstm_cell});
  register_widening("lstm_cell_backward", {lstm_cell});
});

}  // namespace mg::cpu
