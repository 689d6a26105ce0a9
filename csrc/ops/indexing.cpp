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
    fits = d == c.attrs[kAlong.dim] || !known_less(x->shape[d], index->shape[d]);
  }
  if (!fits) {
    c.fail("an index of shape ", index->shape, " does not fit ", x->shape, " outside dimension ",
           c.attrs[kAlong.dim]);
  }
}

Primitive gather_op = Op{
    .name = "gather",
    .tags = kCanFail | kStored,
    .inputs = {"input", {"index", Input::kIndex}},
    .schema = &kGather,
    .infer =
        [](Inference& c) {
          check_index(c);
          c.result(c.in[1]->shape, c.in[0]->dtype);
        },
    .gradient =
        [](Backward& b, size_t) {
          const Tensor zeros = expand(full({}, 0, b.grad()->dtype, b.grad()->device()), b.shape(0));
          return scatter(zeros, b.attrs[kAlong.dim], b.input(1), b.grad(), true);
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
  const int64_t dim = b.attrs[kAlong.dim];
  if (input == 2) return gather(b.grad(), dim, b.input(1));
  if (b.attrs[kScatter.accumulate]) return b.grad();
  const Tensor zeros = full(b.shape(2), 0, b.grad()->dtype, b.grad()->device());
  return scatter(b.grad(), dim, b.input(1), zeros, false);
}

Primitive scatter_op = Op{.name = "scatter",
                          .tags = kCanFail | kStored,
                          .inputs = {"input", {"index", Input::kIndex}, "source"},
                          .schema = &kScatter,
                          .infer = infer_scatter,
                          .gradient = scatter_gradient,
                          .reads = {kIn1, 0, kIn1}};

bool expand_put(const Inputs& in, const Attrs& attrs, Tensors&);

// Takes an index that wrap_index has checked, and a source of that shape.
Primitive put_op = Op{.name = "put_",
                      .inputs = {"target", {"index", Input::kIndex}, "source"},
                      .schema = &kPut,
                      .infer = [](Inference&) {},
                      .writes = [](size_t input) { return input == 0; },
                      .expand = expand_put};

// Autograd and explicit programs know no write but copy_(), so for them all of x is rewritten.
bool expand_put(const Inputs& in, const Attrs& attrs, Tensors&) {
  const Tensor &x = in[0], &index = in[1], &source = in[2];
  if (!devices_known() || (context().grad_enabled && any_requires_grad(in))) {
    const Tensor merged = flatten(x, attrs[kAlong.dim], attrs[kPut.last_dim]);
    copy_(x, view(scatter(merged, attrs[kAlong.dim], index, source, false), x->shape));
    return true;
  }
  if (!strides_known() || !may_overlap(*x, *source)) return false;
  apply(put_op, {x, index, clone(source)}, attrs);
  return true;
}

// Checks indices, and makes them positive.
Primitive wrap_index_op = Op{.name = "wrap_index",
                             .tags = kCanFail | kStored,
                             .inputs = {{"index", Input::kIndex}},
                             .schema = &kWrapIndex,
                             .infer = [](Inference& c) { c.result(c.in[0]->shape, DType::Int64); }};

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

// Indexing by several tensors, as indexing along one dimension by one vector.
struct FlatIndex {
  Tensor table;         // x, with the indexed dimensions next to each other
  int64_t first, last;  // those dimensions, which `positions` addresses as one
  Tensor positions;
  Dims shape;  // of the selection
};

FlatIndex flat_index(const Tensor& x, const Tensors& indices) {
  Ints kept, indexed;
  Tensor flat;
  // The dimensions of the index replace adjacent ones where they stood, and otherwise come first.
  // A 0-d index has no say in that, like the integer that it stands for.
  int64_t first = -1;
  for (int d = 0; d < x->rank(); ++d) {
    if (d >= indices.size() || !indices[d]) {
      kept.push_back(d);
      continue;
    }
    if (x->device().is_host() && !lifted(indices[d])->device().is_host())
      fail("index: a tensor on the CPU cannot take indices from ", indices[d]->device());
    const Tensor checked = apply_one(
        wrap_index_op, {transfer(as_index("index", indices[d]), x->device())},
        named(kWrapIndex.bound(x->shape[d]), kWrapIndex.dim(d), kWrapIndex.negative(true)));
    if (!flat || flat->rank() == 0) {
      first = kept.size();
    } else if (checked->rank() > 0 && first != kept.size()) {
      first = 0;
    }
    if (flat) check_broadcast(flat->shape, checked->shape);
    flat = flat ? flat * Scalar(x->shape[d]) + checked : checked;
    indexed.push_back(d);
  }
  Ints order;
  Dims shape;
  for (int64_t i = 0; i <= kept.size(); ++i) {
    if (i == first) order.append(indexed), shape.append(flat->shape);
    if (i < kept.size()) order.push_back(kept[i]), shape.push_back(x->shape[kept[i]]);
  }
  return {std::ranges::is_sorted(order) ? x : permute(x, order), first,
          first + int64_t(indexed.size()) - 1, reshape(flat, {flat->numel()}), shape};
}

// The vector along `dim`, repeated over the other dimensions of `shape`.
Tensor spread(const Tensor& positions, int64_t dim, Dims shape) {
  Dims along(shape.size(), 1);
  along[dim] = shape[dim] = positions->numel();
  return expand(view(positions, along), shape);
}

// For a GPU, from which only the count comes back. Hit k is where the running count passes k.
Tensor nonzero_by_search(const Tensor& mask) {
  const Tensor flags = cast(view(mask, {mask->numel()}), DType::Int64);
  const Tensor counts =
      apply_one(find_op("scan"), {Tensor(), flags}, named(kScan.dim(0), kScan.start(0)));
  const int64_t count = mask->numel() == 0 ? 0 : value_of<int64_t>(select(counts, 0, -1));
  const int64_t rank = mask->rank();
  if (count == 0 || rank == 0) return full({count, rank}, 0, DType::Int64, mask->device());
  const Tensor hits = arange(0, count, 1, DType::Int64, mask->device());
  Tensor rest = apply_one(find_op("searchsorted"), {counts, hits}, named(kSearch.right(true)));
  Tensors columns(rank, Tensor());
  for (int64_t d = rank - 1; d > 0; --d) {
    columns[d] = binary(remainder_op, rest, Scalar(mask->shape[d]));
    rest = binary(floor_divide_op, rest, Scalar(mask->shape[d]));
  }
  columns[0] = rest;
  return stack(columns, 1);
}

}  // namespace

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  const Attrs attrs = named(kGather.dim(wrap_dim("gather", dim, x->rank())));
  if (known_equal(index->numel(), 0)) {  // PyTorch asks nothing of its shape or dtype
    return clone(view(narrow(flatten(x, 0, -1), 0, 0, 0), index->shape));
  }
  const Tensor y =
      apply_one(gather_op, {at_least_1d(x), at_least_1d(as_index("gather", index))}, attrs);
  return index->rank() ? y : as_new(view(y, {}));
}

Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
               bool accumulate) {
  const Attrs attrs =
      named(kScatter.dim(wrap_dim("scatter", dim, x->rank())), kScatter.accumulate(accumulate));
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
  return apply_one(gather_op, {x, spread(positions, dim, x->shape)},
                   named(kGather.dim(dim), kGather.whole_slices(true)));
}

Tensor index(const Tensor& x, const Tensors& indices) {
  const auto [table, first, last, positions, shape] = flat_index(x, indices);
  return as_new(view(index_select(flatten(table, first, last), first, positions), shape));
}

void put_(const Tensor& x, const Tensors& indices, Tensor values) {
  const auto [table, first, last, positions, shape] = flat_index(x, indices);
  while (values->rank() > shape.size() && values->shape[0] == 1) values = select(values, 0, 0);
  if (cannot_broadcast_to(values->shape, shape)) {
    fail("index: cannot assign values of shape ", values->shape, " to a selection of shape ",
         shape);
  }
  Dims merged = table->shape;
  for (int64_t d = first; d < last; ++d) merged.erase(first);
  const Tensor index = spread(positions, first, merged);
  const Tensor source =
      reshape(expand(cast(transfer(values, x->device()), x->dtype), shape), index->shape);
  apply(put_op, {table, index, source}, named(kPut.dim(first), kPut.last_dim(last)));
}

Tensor nonzero(const Tensor& x) {
  if (context().recorder) {
    fail<ErrorKind::Trace>(
        "the shape of nonzero() and of x[mask] depends on values, which a program "
        "cannot replay. Keep the shape with where() or masked_fill()");
  }
  const Tensor mask = contiguous(cast(x, DType::Bool));
  if (!mask->device().is_host()) return nonzero_by_search(mask);
  const uint8_t* flags = mask->data_as<uint8_t>();
  const int64_t size = mask->numel().value(), rank = x->rank();
  const int64_t count = size - std::count(flags, flags + size, 0);
  const Tensor rows = allocate_tensor({count, rank}, DType::Int64);
  if (count == 0 || rank == 0) return rows;
  const auto sizes = x->sizes();
  const int64_t length = sizes[rank - 1];
  int64_t *row = rows->data_as<int64_t>(), *const end = row + count * rank;
  for (int64_t line = 0; row != end; ++line, flags += length) {
    // Each column is written and only then kept or not, since a branch would be unpredictable.
    int64_t* const first = row;
    for (int64_t column = 0; column < length && row != end; ++column) {
      row[rank - 1] = column;
      row += rank * (flags[column] != 0);
    }
    for (int64_t d = rank - 2, rest = line; d >= 0 && row != first; rest /= sizes[d--]) {
      const int64_t position = rest % sizes[d];
      for (int64_t* at = first; at != row; at += rank) at[d] = position;
    }
  }
  return rows;
}

}  // namespace mg
