#include "cpu/elementwise.h"

#include <limits>
#include <map>

#include "core/error.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

constexpr int kMaxInputs = 3;

// C++ leaves a float that is out of range undefined. This gives what PyTorch does on x86-64.
template <class To, class From>
To cast_value(From x) {
  if constexpr (std::is_class_v<From>) {
    return cast_value<To>(static_cast<float>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    using Wide = std::conditional_t<sizeof(To) == 8 || std::is_unsigned_v<To>, int64_t, int32_t>;
    constexpr Wide kLowest = std::numeric_limits<Wide>::min();
    return static_cast<To>(x >= From(kLowest) && x < -From(kLowest) ? Wide(x) : kLowest);
  } else {
    return static_cast<To>(x);
  }
}

template <class To, class From>
void cast_loop(const Block* blocks, int64_t rows, int64_t columns) {
  const Block to = blocks[0], from = blocks[1];
  if constexpr (std::is_same_v<To, From>) {
    copy_block(to, from, sizeof(To), rows, columns);
  } else {
    // A bool is read as a byte, since memory from outside may hold any value.
    using Stored = std::conditional_t<std::is_same_v<From, bool>, uint8_t, From>;
    for (int64_t row = 0; row < rows; ++row) {
      To* out = reinterpret_cast<To*>(to.data + row * to.row_step);
      const char* in = from.data + row * from.row_step;
      for (int64_t i = 0; i < columns; ++i) {
        out[i] = cast_value<To, From>(*reinterpret_cast<const Stored*>(in + i * from.step));
      }
    }
  }
}

// The active instruction set's table with its gaps filled. Constant once kernels are registered,
// and never destroyed, since a thread may outlive the static objects.
auto& ops_by_name = *new std::map<std::string_view, ElementwiseOp>;
Loop casts[kDTypeCount][kDTypeCount];

void fill_table() {
  for (const ElementwiseTable* table : {&baseline::elementwise_table(), &elementwise_table()}) {
    for (const ElementwiseOp& row : std::span(table->begin, table->end)) {
      ElementwiseOp& op = ops_by_name.try_emplace(row.name, row).first->second;
      op.divides |= row.divides;
      for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
        if (row.loops[dtype]) op.loops[dtype] = row.loops[dtype];
      }
    }
  }
  for (int from = 0; from < kDTypeCount; ++from) {
    for (int to = 0; to < kDTypeCount; ++to) {
      if ((casts[to][from] = elementwise_table().casts[to][from])) continue;
      casts[to][from] = dispatch_with_halves(DType(to), [&]<class To>() {
        return dispatch_with_halves(DType(from),
                                    []<class From>() -> Loop { return cast_loop<To, From>; });
      });
    }
  }
}

[[gnu::noinline]] void map_tiles(Loop loop, const Array& out, std::span<const Array> in) {
  const int count = 1 + in.size();
  const Array* operands[1 + kMaxInputs] = {&out};
  void* data[1 + kMaxInputs] = {out.data};
  for (int i = 1; i < count; ++i) {
    operands[i] = &in[i - 1];
    data[i] = in[i - 1].data;
  }
  const Tiling tiling({operands, operands + count});
  bool buffered[1 + kMaxInputs] = {};
  for (int i = 0; i < count; ++i) buffered[i] = tiling.needs_buffer(i);

  parallel_for(tiling.tiles(), tiling.tiles_per_task(), [&](int64_t begin, int64_t end) {
    alignas(kAlignment) char buffers[1 + kMaxInputs][kTileSize * sizeof(double)];
    tiling.for_each(begin, end, data, [&](Block* blocks, int64_t rows, int64_t columns) {
      const Block result = blocks[0];
      bool flat = true;  // whether every block is one long row
      for (int i = 0; i < count; ++i) {
        flat &= buffered[i] || blocks[i].row_step == blocks[i].step * columns;
        if (!buffered[i]) continue;
        const Block buffer = dense_block(buffers[i], item_size(operands[i]->dtype), columns);
        if (i > 0) copy_block(buffer, blocks[i], buffer.step, rows, columns);
        blocks[i] = buffer;
      }
      loop(blocks, flat ? 1 : rows, flat ? rows * columns : columns);
      if (buffered[0]) copy_block(result, blocks[0], blocks[0].step, rows, columns);
    });
  });
}

// The number of elements if the array is row-major, and otherwise 0.
int64_t dense_count(const Array& array) {
  int64_t count = 1;
  for (size_t d = array.shape.size(); d-- > 0; count *= array.shape[d]) {
    if (array.strides[d] != count && array.shape[d] != 1) return 0;
  }
  return count;
}

// Most calls are small, with operands that are dense or single numbers, and need no tiles.
void map(Loop loop, const Array& out, std::span<const Array> in) {
  const int64_t count = dense_count(out);
  if (count == 0 || count > kTaskSize) return map_tiles(loop, out, in);
  Block blocks[1 + kMaxInputs];
  blocks[0] = {out.as<char>(), 0, item_size(out.dtype)};
  for (size_t i = 0; i < in.size(); ++i) {
    const int64_t own = dense_count(in[i]);
    if (own != count && own != 1) return map_tiles(loop, out, in);
    blocks[1 + i] = {in[i].as<char>(), 0, own == 1 ? 0 : item_size(in[i].dtype)};
  }
  loop(blocks, 1, count);
}

void check_divisor(const char* op, const Array& divisor) {
  const Array* operands[] = {&divisor};
  const Tiling tiling(operands);
  const int64_t size = item_size(divisor.dtype);
  tiling.for_each(
      0, tiling.tiles(), &divisor.data, [&](Block* block, int64_t rows, int64_t columns) {
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t column = 0; column < columns; ++column) {
            const char* bytes = block->data + row * block->row_step + column * block->step;
            if (std::all_of(bytes, bytes + size, [](char byte) { return byte == 0; })) {
              fail(op, ": ZeroDivisionError: integer division by zero");
            }
          }
        }
      });
}

void run_op(const Call& call) {
  const auto& op = *static_cast<const ElementwiseOp*>(call.row);
  const Array& last = call.in.back();
  if (op.divides && !is_floating(last.dtype) && call.out[0].numel() != 0) {
    check_divisor(op.name, last);
  }
  map(op.loops[int(last.dtype)], call.out[0], call.in);
}

void cast(const Array& to, const Array& from) {
  if (to.dtype == from.dtype) return copy(to, from);
  map(casts[int(to.dtype)][int(from.dtype)], to, {&from, 1});
}

}  // namespace

Loop find_loop(std::string_view name, DType input, DType result) {
  if (name == "cast") return casts[int(result)][int(input)];
  const auto found = ops_by_name.find(name);
  if (found != ops_by_name.end() && found->second.loops[int(input)])
    return found->second.loops[int(input)];
  fail<ErrorKind::NotImplemented>(name, ": there is no elementwise loop for ", input);
}

static const Registration kernels([] {
  fill_table();
  for (const auto& [name, op] : ops_by_name) {
    DTypes dtypes = set_of(DType::Bool);  // a comparison's result, or the condition of `where`
    for (int dtype = 0; dtype < kDTypeCount; ++dtype) dtypes |= op.loops[dtype] ? set_of(dtype) : 0;
    register_kernel(name, DeviceType::CPU, {.run = run_op, .dtypes = dtypes, .row = &op});
  }
  register_kernel("cast", DeviceType::CPU,
                  {[](const Call& call) { cast(call.out[0], call.in[0]); }, nullptr, kAllDTypes});
  register_kernel("copy_", DeviceType::CPU,
                  {[](const Call& call) { cast(call.in[0], call.in[1]); }, nullptr, kAllDTypes});
});

}  // namespace mg::cpu
