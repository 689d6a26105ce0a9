#include "autograd/engine.h"
#include "ops/ops.h"
#include "tests/check.h"

using namespace mg;
using testing::raises;

namespace {

Tensor counting(const Dims& shape) {
  return view(arange(0, product(shape), 1, DType::Float64), shape);
}

Tensor leaf(const Dims& shape) {
  Tensor x = clone(counting(shape));
  set_requires_grad(x, true);
  return x;
}

std::vector<double> values(const Tensor& x) {
  const Tensor dense = contiguous(cast(x, DType::Float64));
  return {dense->data_as<double>(), dense->data_as<double>() + dense->numel().value()};
}

using Values = std::vector<double>;

}  // namespace

TEST(free_sizes_simplify_and_bind) {
  const Dim n = Dim::symbol("n"), m = Dim::symbol("m");
  CHECK(known_equal(floor_divide(n * m * 784, n), m * 784));
  CHECK(known_equal((n + 1) * (n - 1), n * n - 1));
  CHECK(floor_divide(n + 3, 2).bind({{n, 4}}) == 3);
  CHECK(n + 1 > 0);
  CHECK(raises(ErrorKind::Trace, "cannot decide", [&] { return n < m; }));
}

TEST(views_share_memory_and_writes_count) {
  const Tensor x = counting({2, 3});
  const Tensor column = select(transpose(x, 0, 1), 0, -1);
  CHECK(column->storage == x->storage && column->offset == 2 && column->strides[0] == 3);
  copy_(column, 9);
  CHECK(values(x) == Values{0, 1, 9, 3, 4, 9});
  CHECK(x->storage->version == 1);
  CHECK(raises(ErrorKind::Runtime, "use reshape()", [&] { view(transpose(x, 0, 1), {6}); }));
}

TEST(an_overlapping_copy_reads_before_it_writes) {
  const Tensor x = counting({4});
  copy_(slice(x, 0, 1, 4), slice(x, 0, 0, 3));
  CHECK(values(x) == Values{0, 0, 1, 2});
}

TEST(operands_broadcast_and_promote) {
  const Tensor rows = arange(0, 2, 1, DType::UInt8), columns = arange(0, 3, 1, DType::Int8);
  const Tensor total = unsqueeze(rows, 1) + columns;
  CHECK(total->dtype == DType::Int16 && values(total) == Values{0, 1, 2, 1, 2, 3});
  CHECK((rows * 0.5)->dtype == DType::Float32);
  CHECK(
      raises(ErrorKind::Runtime, "add: cannot broadcast (2,) with (3,)", [&] { rows + columns; }));
}

TEST(a_matrix_product_and_its_gradients) {
  const Tensor a = leaf({2, 3}), b = leaf({3, 2});
  const Tensor product = matmul(a, b);
  CHECK(values(product) == Values{10, 13, 28, 40});
  backward({sum(product)}, {Tensor()}, {});
  CHECK(values(a->grad.value) == Values{1, 5, 9, 1, 5, 9});
  CHECK(values(b->grad.value) == Values{3, 3, 5, 5, 7, 7});
}

TEST(a_write_through_a_view_reaches_the_base_and_its_other_views) {
  const Tensor x = leaf({3}), y = x + 0;
  const Tensor tail = slice(y, 0, 1, 3);
  in_place(mul_op, slice(y, 0, 0, 2), 10);
  backward({sum(tail)}, {Tensor()}, {});
  CHECK(values(x->grad.value) == Values{0, 10, 1});
}

TEST(backward_notices_that_a_saved_tensor_changed) {
  const Tensor y = unary(exp_op, leaf({2}));
  in_place(add_op, y, 1);
  CHECK(raises(ErrorKind::Runtime, "exp saved", [&] { backward({sum(y)}, {Tensor()}, {}); }));
}

TEST(a_long_tape_is_freed_without_recursion) {
  const Tensor x = leaf({});
  Tensor y = x;
  for (int i = 0; i < 200'000; ++i) y = y + x;
  y = {};
  CHECK(x.unique());
}

TEST(the_allocator_reuses_blocks_and_does_not_hoard) {
  const void* first = allocate_tensor({100'000}, DType::Float32)->data();
  CHECK(allocate_tensor({100'000}, DType::Float32)->data() == first);
  const MemoryUse before = memory_use({});
  for (int64_t size = 1; size <= 500; ++size) allocate_tensor({size << 16}, DType::UInt8);
  CHECK(memory_use({}).live == before.live);
  CHECK(memory_use({}).cached <= before.cached + 3 * (500 << 16));
  CHECK(
      raises(ErrorKind::Runtime, "overflows", [] { full({1L << 40, 1L << 40}, 0, DType::Bool); }));
}
