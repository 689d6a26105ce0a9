#include "autograd/engine.h"
#include "core/recorder.h"
#include "ops/ops.h"
#include "ops/shape_rules.h"

namespace mg {
namespace {

void check_index(Inference& c) {
  const Tensor &x = c.in[0], &index = c.in[1];
  bool fits = index->rank() == x->rank();
  for (int d = 0; fits && d < x->rank(); ++d) {
    fits = d == c.attrs.integer(0) || !known_less(x->shape[d], index->shape[d]);
  }
  if (!fits) {
    c.fail("an index of shape ", index->shape, " does not fit ", x->shape, " outside dimension ",
           c.attrs.ints[0]);
  }
}

// Takes x and the index. ints: the dimension, and whether errors speak of index_select().
Op gather_op = {.name = "gather",
                .tags = kCanFail,
                .infer =
                    [](Inference& c) {
                      check_index(c);
                      c.result(c.in[1]->shape, c.in[0]->dtype);
                    },
                .gradient =
                    [](Backward& b, size_t) {
                      const Tensor zeros =
                          expand(full({}, 0, b.grad()->dtype, b.grad()->device()), b.shape(0));
                      return scatter(zeros, b.attrs.integer(0), b.input(1), b.grad(), true);
                    },
                .reads = {kIn1}};

void infer_scatter(Inference& c) {
  check_index(c);
  if (c.in[2]->dtype != c.in[0]->dtype || known_different(c.in[2]->shape, c.in[1]->shape)) {
    c.fail("cannot put a ", c.in[2], " source into ", c.in[0], " by an index of shape ",
           c.in[1]->shape);
  }
  c.result(c.in[0]->shape, c.in[0]->dtype);
}

Tensor scatter_gradient(Backward& b, size_t input) {
  const int64_t dim = b.attrs.integer(0);
  if (input == 2) return gather(b.grad(), dim, b.input(1));
  if (b.attrs.integer(1)) return b.grad();
  const Tensor zeros = full(b.shape(2), 0, b.grad()->dtype, b.grad()->device());
  return scatter(b.grad(), dim, b.input(1), zeros, false);
}

// Takes x, the index and a source of the index's shape. ints: the dimension, and whether to add.
Op scatter_op = {.name = "scatter",
                 .tags = kCanFail,
                 .infer = infer_scatter,
                 .gradient = scatter_gradient,
                 .reads = {kIn1, 0, kIn1}};

// Checks indices, and makes them positive. ints: the size, the dimension, whether to allow
// negatives.
Op wrap_index_op = {.name = "wrap_index", .tags = kCanFail, .infer = [](Inference& c) {
                      c.result(c.in[0]->shape, DType::Int64);
                    }};

Tensor as_index(std::string_view op, const Tensor& index) {
  if (index->dtype != DType::Int64 && index->dtype != DType::Int32) {
    fail(op, ": expected an int64 or int32 index, got ", index);
  }
  return cast(index, DType::Int64);
}

void check_broadcast(const Dims& a, const Dims& b) {
  try {
    broadcast_shapes("index", a, b);
  } catch (Error& error) {
    if (error.kind == ErrorKind::Runtime) error.kind = ErrorKind::Index;
    throw;
  }
}

Tensor at_least_1d(const Tensor& x) { return x->rank() ? x : view(x, {1}); }

}  // namespace

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  const Attrs attrs{.ints = {wrap_dim("gather", dim, x->rank()), false}};
  const Tensor y =
      apply_one(gather_op, {at_least_1d(x), at_least_1d(as_index("gather", index))}, attrs);
  return index->rank() ? y : as_new(view(y, {}));
}

Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
               bool accumulate) {
  const Attrs attrs{.ints = {wrap_dim("scatter", dim, x->rank()), accumulate}};
  const Tensor positions = at_least_1d(as_index("scatter", index));
  Tensor values = at_least_1d(source);
  for (int d = 0; d < values->rank() && values->rank() == positions->rank(); ++d) {
    if (known_equal(values->shape[d], positions->shape[d])) continue;
    if (known_less(values->shape[d], positions->shape[d])) break;
    values = narrow(values, d, 0, positions->shape[d]);
  }
  const Tensor y = apply_one(scatter_op, {at_least_1d(x), positions, values}, attrs);
  return x->rank() ? y : as_new(view(y, {}));
}

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  dim = wrap_dim("index_select", dim, x->rank());
  if (index->rank() > 1) {
    fail<ErrorKind::Index>("index_select: expected a vector of indices, got shape ", index->shape);
  }
  const Tensor positions = as_index("index_select", index);
  if (x->rank() == 0) return gather(x, 0, reshape(positions, {}));
  Dims along(x->rank(), 1), shape = x->shape;
  along[dim] = shape[dim] = index->numel();
  return apply_one(gather_op, {x, expand(view(positions, along), shape)}, {.ints = {dim, true}});
}

// The indexed dimensions are merged into one, which a single index_select() then reads.
Tensor index(const Tensor& x, const Tensors& indices) {
  Ints before, indexed, after;
  Tensor flat;
  for (int d = 0; d < x->rank(); ++d) {
    if (d >= indices.size() || !indices[d]) {
      (indexed.empty() ? before : after).push_back(d);
      continue;
    }
    const Tensor checked =
        apply_one(wrap_index_op, {as_index("index", indices[d])}, {.ints = {x->shape[d], d, true}});
    if (flat) check_broadcast(flat->shape, checked->shape);
    flat = flat ? flat * Scalar(x->shape[d]) + checked : checked;
    indexed.push_back(d);
  }
  // The dimensions of the index replace adjacent ones where they stood, and otherwise come first.
  const bool adjacent = indexed.back() - indexed[0] + 1 == indexed.size();
  Ints order = adjacent ? before : Ints();
  const int64_t dim = order.size();
  order.append(indexed);
  if (!adjacent) order.append(before);
  order.append(after);
  const Tensor merged = flatten(permute(x, order), dim, dim + indexed.size() - 1);
  const std::span<const Dim> sizes = merged->shape;
  Dims shape(sizes.first(dim));
  shape.append(flat->shape);
  shape.append(sizes.subspan(dim + 1));
  return as_new(view(index_select(merged, dim, reshape(flat, {flat->numel()})), shape));
}

void put_(const Tensor& x, const Tensor& positions, const Tensor& values) {
  if (cannot_broadcast_to(values->shape, positions->shape)) {
    fail("index: cannot assign values of shape ", values->shape, " to a selection of shape ",
         positions->shape);
  }
  const Tensor source = expand(cast(values, x->dtype), positions->shape);
  const auto flat = [](const Tensor& t) { return reshape(t, {t->numel()}); };
  copy_(x, view(scatter(flat(x), 0, flat(positions), flat(source), false), x->shape));
}

Tensor nonzero(const Tensor& x) {
  if (context().recorder) {
    fail<ErrorKind::Trace>(
        "the shape of nonzero() and of x[mask] depends on values, which a program "
        "cannot replay. Keep the shape with where() or masked_fill()");
  }
  const Tensor mask = contiguous(binary(ne_op, x, 0));
  const std::span<const bool> flags(mask->data_as<bool>(), mask->numel().value());
  const Tensor rows = allocate_tensor({std::ranges::count(flags, true), x->rank()}, DType::Int64);
  int64_t* row = rows->data_as<int64_t>();
  for (size_t i = 0; i < flags.size(); ++i) {
    if (!flags[i]) continue;
    for (int64_t d = x->rank(), rest = i; d-- > 0; rest /= x->sizes()[d])
      row[d] = rest % x->sizes()[d];
    row += x->rank();
  }
  return rows;
}

void register_indexing_ops() { register_ops({&gather_op, &scatter_op, &wrap_index_op}); }

}  // namespace mg
