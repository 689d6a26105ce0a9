#include "autograd/engine.h"
#include "core/recorder.h"
#include "ops/ops.h"

namespace mg {
namespace {

constexpr struct Shaping : Schema {
  List<Dim> shape = lengths("shape");  // -1 is what is left over, or for `expand` the old size
} kShape;

constexpr struct Permutation : Schema {
  List<int64_t> dims = list("dims", Attribute::kOrder);  // where those of the result come from
} kPermute;

constexpr struct Diagonal : Schema {
  Field<int64_t> dim1 = axis("dim1"), dim2 = axis("dim2");
  Field<Dim> offset = length("offset");
} kDiagonal;

constexpr struct Unfolding : Along {
  Field<Dim> window = length("size"), step = length("step");
} kUnfold;

constexpr struct Detaching : Schema {
  Field<bool> silent = flag("silent");
} kDetach;

// For the view and then its base: the rank, shape, strides and offset, which counts from the
// base's.
constexpr struct AsStrided : Schema {
  List<Dim> layouts = lengths("layouts");
} kAsStrided;

// Fills in a size of -1, and checks the number of elements.
Dims resolve_shape(std::string_view op, const Layout& x, Dims shape) {
  Dim* open = nullptr;
  Dim known = 1;
  for (Dim& size : shape) {
    if (!open && known_equal(size, -1)) {
      open = &size;
    } else {
      known = known * size;
    }
  }
  const Dims asked = shape;
  if (open && known_equal(known, 0)) fail(op, ": the size -1 in ", asked, " could be anything");
  if (open) *open = floor_divide(x.numel(), known);
  const auto negative = [](Dim size) { return known_less(size, 0); };
  if (std::ranges::any_of(shape, negative) || known_different(product(shape), x.numel())) {
    fail(op, ": cannot arrange the ", x.numel(), " elements of ", x.shape, " as ", asked);
  }
  check_shape(op, shape);
  return shape;
}

// Strides that give `from` this shape without a copy. Each run of dimensions that is evenly spaced
// in memory must hold a whole number of the new dimensions.
std::optional<Ints> view_strides(const Layout& from, const Dims& shape) {
  if (from.is_contiguous()) return contiguous_strides(shape);
  Ints strides(shape.size());
  int next = static_cast<int>(shape.size()) - 1;
  for (int d = from.rank() - 1; d >= 0;) {
    while (d > 0 && from.sizes()[d] == 1) --d;
    const int64_t step = from.strides[d];
    int64_t run = from.sizes()[d--], covered = 1;
    while (d >= 0 && (from.sizes()[d] == 1 || from.strides[d] == run * step))
      run *= from.sizes()[d--];
    for (; next >= 0 && (covered < run || shape[next] == 1); --next) {
      strides[next] = covered * step;
      covered *= shape[next].value();
    }
    if (covered != run) return std::nullopt;
  }
  return strides;
}

void infer_reshape(Inference& c) {
  c.result(resolve_shape(c.op.name, *c.in[0], Dims(c.attrs[kShape.shape])), c.in[0]->dtype);
}

Tensor reshape_gradient(Backward& b, size_t) { return reshape(b.grad(), b.shape(0)); }

Primitive view_op =
    Op{.name = "view",
       .tags = kView | kStored,
       .inputs = {"input"},
       .schema = &kShape,
       .infer = infer_reshape,
       .restride =
           [](const Layout& from, Layout& to, const Attrs&) {
             std::optional<Ints> strides = view_strides(from, to.shape);
             if (!strides) {
               fail("view: a tensor of shape ", from.shape, " with strides ", from.strides,
                    " cannot be viewed as ", to.shape, "; use reshape(), which copies if it must");
             }
             to.strides = std::move(*strides);
           },
       .gradient = reshape_gradient};

bool expand_reshape(const Inputs& in, const Attrs& attrs, Tensors& results) {
  if (!strides_known()) return false;
  const Dims shape = resolve_shape("reshape", *in[0], Dims(attrs[kShape.shape]));
  results.push_back(view_strides(*in[0], shape)
                        ? view(in[0], shape)
                        : as_new(view(clone(in[0], MemoryFormat::Contiguous), shape)));
  return true;
}

// Whether it copies depends on strides, so an explicit program keeps it whole.
Primitive reshape_op = Op{.name = "reshape",
                          .tags = kView | kStored,
                          .inputs = {"input"},
                          .schema = &kShape,
                          .infer = infer_reshape,
                          .gradient = reshape_gradient,
                          .expand = expand_reshape};

Primitive permute_op = Op{.name = "permute",
                          .tags = kView | kStored,
                          .inputs = {"input"},
                          .schema = &kPermute,
                          .infer =
                              [](Inference& c) {
                                TensorImpl& result = c.result({}, c.in[0]->dtype);
                                for (int64_t d : c.attrs[kPermute.dims])
                                  result.shape.push_back(c.in[0]->shape[d]);
                              },
                          .restride =
                              [](const Layout& from, Layout& to, const Attrs& attrs) {
                                for (int64_t d : attrs[kPermute.dims])
                                  to.strides.push_back(from.strides[d]);
                              },
                          .gradient =
                              [](Backward& b, size_t) {
                                const auto dims = b.attrs[kPermute.dims];
                                Ints inverse(dims.size());
                                for (size_t d = 0; d < inverse.size(); ++d) inverse[dims[d]] = d;
                                return permute(b.grad(), inverse);
                              }};

void infer_expand(Inference& c) {
  const Dims& from = c.in[0]->shape;
  Dims& shape = c.result(Dims(c.attrs[kShape.shape]), c.in[0]->dtype).shape;
  bool valid = from.size() <= shape.size();
  for (size_t back = 1; valid && back <= from.size(); ++back) {
    const Dim old = from[from.size() - back];
    Dim& size = shape[shape.size() - back];
    if (known_equal(size, -1)) size = old;
    valid = !known_different(old, 1) || !known_different(old, size);
  }
  if (!valid) c.fail("cannot expand ", from, " to ", c.attrs[kShape.shape]);
  check_shape(c.op.name, shape);
  if (c.has_strides) byte_size(shape, c.in[0]->dtype);
}

Primitive expand_op = Op{.name = "expand",
                         .tags = kView | kStored,
                         .inputs = {"input"},
                         .schema = &kShape,
                         .infer = infer_expand,
                         .restride =
                             [](const Layout& from, Layout& to, const Attrs&) {
                               to.strides.resize(to.rank() - from.rank());
                               for (int d = 0; d < from.rank(); ++d) {
                                 const bool kept = from.shape[d] == to.shape[to.strides.size()];
                                 to.strides.push_back(kept ? from.strides[d] : 0);
                               }
                             },
                         .gradient = [](Backward& b, size_t) { return b.grad(); }};

// The gradient of an operation that picks some elements.
Tensor placed_in_zeros(Backward& b, size_t) {
  const Tensor grad = full(b.shape(0), 0, b.grad()->dtype, b.grad()->device());
  copy_(apply_one(b.node->op, {grad}, b.attrs), b.grad());
  return grad;
}

// The first element of a diagonal, along the two dimensions.
std::array<Dim, 2> diagonal_start(const Dims& shape, const Attrs& attrs) {
  const Dim offset = attrs[kDiagonal.offset];
  return {slice_bound(max(0 - offset, 0), shape[attrs[kDiagonal.dim1]]),
          slice_bound(max(offset, 0), shape[attrs[kDiagonal.dim2]])};
}

template <class Vector, class Item>
Vector with_diagonal(Vector items, const Attrs& attrs, Item last) {
  items.erase(std::max(attrs[kDiagonal.dim1], attrs[kDiagonal.dim2]));
  items.erase(std::min(attrs[kDiagonal.dim1], attrs[kDiagonal.dim2]));
  items.push_back(last);
  return items;
}

void infer_diagonal(Inference& c) {
  const Dims& shape = c.in[0]->shape;
  if (c.attrs[kDiagonal.dim1] == c.attrs[kDiagonal.dim2])
    c.fail("expected two different dimensions");
  const auto [row, column] = diagonal_start(shape, c.attrs);
  const Dim length =
      slice_bound(shape[c.attrs[kDiagonal.dim1]] - row, shape[c.attrs[kDiagonal.dim2]] - column);
  c.result(with_diagonal(shape, c.attrs, length), c.in[0]->dtype);
}

void restride_diagonal(const Layout& from, Layout& to, const Attrs& attrs) {
  const int64_t down = from.strides[attrs[kDiagonal.dim1]],
                right = from.strides[attrs[kDiagonal.dim2]];
  const auto [row, column] = diagonal_start(from.shape, attrs);
  to.strides = with_diagonal(from.strides, attrs, down + right);
  if (to.shape.back() > 0) to.offset += row.value() * down + column.value() * right;
}

Primitive diagonal_op = Op{.name = "diagonal",
                           .tags = kView | kStored,
                           .inputs = {"input"},
                           .schema = &kDiagonal,
                           .infer = infer_diagonal,
                           .restride = restride_diagonal,
                           .gradient = placed_in_zeros};

void infer_unfold(Inference& c) {
  const Dim size = c.attrs[kUnfold.window], step = c.attrs[kUnfold.step];
  Dims& shape = c.result(c.in[0]->shape, c.in[0]->dtype).shape;
  Dim& length = shape[c.attrs[kAlong.dim]];
  if (known_less(size, 0) || known_less(length, size) || known_less(step, 1)) {
    c.fail("cannot take windows of ", size, " in steps of ", step, " from ", length, " elements");
  }
  length = floor_divide(length - size, step) + 1;
  shape.push_back(size);
  check_shape(c.op.name, shape);
  if (c.has_strides) byte_size(shape, c.in[0]->dtype);
}

void restride_unfold(const Layout& from, Layout& to, const Attrs& attrs) {
  const int64_t dim = attrs[kAlong.dim];
  to.strides = from.strides;
  to.strides.push_back(from.strides[dim]);
  if (to.shape[dim] > 1) to.strides[dim] *= attrs[kUnfold.step].value();
}

// Windows may overlap, so each element adds its gradient at the position that it came from.
Tensor unfold_gradient(Backward& b, size_t) {
  const int64_t dim = b.attrs[kAlong.dim], last = b.shape(0).size() - 1;
  const Device device = b.grad()->device();
  const Tensor positions =
      apply_one(b.node->op, {arange(0, b.shape(0)[dim], 1, DType::Int64, device)},
                b.attrs.with(kUnfold.dim(0)));
  const Tensor grad = flatten(transpose(b.grad(), dim, last), -2, -1);
  const Tensor zeros = transpose(full(b.shape(0), 0, grad->dtype, device), dim, last);
  const Tensor sums =
      scatter(zeros, last, expand(flatten(positions, 0, 1), grad->shape), grad, true);
  return transpose(sums, dim, last);
}

Primitive unfold_op = Op{.name = "unfold",
                         .tags = kView | kStored,
                         .inputs = {"input"},
                         .schema = &kUnfold,
                         .infer = infer_unfold,
                         .restride = restride_unfold,
                         .gradient = unfold_gradient};

std::array<Layout, 2> read_description(const Attrs& attrs) {
  std::array<Layout, 2> layouts;
  std::span<const int64_t> rest = as_ints(attrs[kAsStrided.layouts]);
  for (Layout& layout : layouts) {
    const int64_t rank = rest[0];
    layout = {to_dims(rest.subspan(1, rank)), Ints(rest.subspan(1 + rank, rank)),
              rest[1 + 2 * rank]};
    rest = rest.subspan(2 + 2 * rank);
  }
  return layouts;
}

Tensor as_strided_gradient(Backward& b, size_t) {
  auto [view, base] = read_description(b.attrs);
  for (int d = 0; d < view.rank(); ++d) {
    if (view.strides[d] == 0 && view.shape[d] > 1) view.shape[d] = 1;
  }
  const BaseAndView grad = zero_base_and_view(describe_view(view, base), b.grad());
  const Tensor values = sum_to(b.grad(), view.shape);
  if (view.is_injective()) {
    copy_(grad.view, values);
    return grad.base;
  }
  // Overlapping windows: gradients add up by address.
  const Tensor addresses = arange(0, base.extent(), 1, DType::Int64, values->device());
  const Tensor index = apply_one(as_strided_op, {addresses}, describe_view(view, *addresses));
  const Tensor zeros = full(addresses->shape, 0, values->dtype, values->device());
  const Tensor memory = scatter(zeros, 0, flatten(index, 0, -1), flatten(values, 0, -1), true);
  return apply_one(as_strided_op, {memory}, describe_view(base, *memory));
}

bool expand_requires_grad(const Inputs& in, const Attrs& attrs, Tensors&) {
  set_requires_grad(in[0], attrs[kRequiresGrad.wanted]);
  return !context().recorder;
}

int existing_dim(std::string_view op, const Tensor& x, int64_t dim) {
  if (x->rank() == 0) fail<ErrorKind::Index>(op, ": a 0-d tensor has no dimension to index");
  return wrap_dim(op, dim, x->rank());
}

}  // namespace

Primitive slice_op =
    Op{.name = "slice",
       .tags = kView | kStored,
       .inputs = {"input"},
       .schema = &kSlice,
       .infer =
           [](Inference& c) {
             const Dim start = c.attrs[kSlice.start], length = c.attrs[kSlice.count];
             Dim& size = c.result(c.in[0]->shape, c.in[0]->dtype).shape[c.attrs[kAlong.dim]];
             if (known_less(start, 0) || known_less(length, 0) || known_less(size, start) ||
                 known_less(size - 1, start + (length - 1) * c.attrs[kSlice.step])) {
               c.fail(length, " elements from ", start, " on do not fit in dimension ",
                      c.attrs[kSlice.dim], " of ", c.in[0]->shape);
             }
             size = length;
           },
       .restride =
           [](const Layout& from, Layout& to, const Attrs& attrs) {
             const int64_t dim = attrs[kAlong.dim];
             to.strides = from.strides;
             to.offset += attrs[kSlice.start].value() * from.strides[dim];
             if (attrs[kSlice.count] > 1) to.strides[dim] *= attrs[kSlice.step];
           },
       .gradient = placed_in_zeros};

Primitive select_op =
    Op{.name = "select",
       .tags = kView | kStored,
       .inputs = {"input"},
       .schema = &kSelect,
       .infer =
           [](Inference& c) {
             const int64_t dim = c.attrs[kAlong.dim];
             const Dim index = c.attrs[kSelect.index], size = c.in[0]->shape[dim];
             if (known_less(size - 1, index) || known_less(index + size, 0)) {
               c.fail<ErrorKind::Index>("index ", index, " is out of range for dimension ", dim,
                                        " of size ", size);
             }
             c.result(c.in[0]->shape, c.in[0]->dtype).shape.erase(dim);
           },
       .restride =
           [](const Layout& from, Layout& to, const Attrs& attrs) {
             const int64_t dim = attrs[kAlong.dim], index = attrs[kSelect.index].value();
             to.strides = from.strides;
             to.strides.erase(dim);
             to.offset += (index < 0 ? index + from.sizes()[dim] : index) * from.strides[dim];
           },
       .gradient = placed_in_zeros};

// Its callers check the bounds. In a program it stays within the extent of its input.
Primitive as_strided_op =
    Op{.name = "as_strided",
       .tags = kView,
       .inputs = {"input"},
       .schema = &kAsStrided,
       .infer = [](Inference& c) { c.result(read_description(c.attrs)[0].shape, c.in[0]->dtype); },
       .restride =
           [](const Layout&, Layout& to, const Attrs& attrs) {
             const Layout view = read_description(attrs)[0];
             to.strides = view.strides;
             to.offset += view.offset;
           },
       .gradient = as_strided_gradient};

Primitive detach_op =
    Op{.name = "detach",
       .tags = kView | kStored,
       .inputs = {"input"},
       .schema = &kDetach,
       .infer =
           [](Inference& c) {
             c.result(c.in[0]->shape, c.in[0]->dtype).silent = c.attrs[kDetach.silent];
           },
       .restride = [](const Layout& from, Layout& to, const Attrs&) { to.strides = from.strides; }};

// An operation so that a replay sets it too.
Primitive requires_grad_op = Op{.name = "requires_grad_",
                                .tags = kStored,
                                .inputs = {"input"},
                                .schema = &kRequiresGrad,
                                .infer = [](Inference&) {},
                                .expand = expand_requires_grad};

Attrs describe_view(const Layout& view, const Layout& base) {
  Dims layouts;
  for (const Layout* layout : {&view, &base}) {
    layouts.push_back(layout->rank());
    layouts.append(layout->shape);
    layouts.append(to_dims(layout->strides));
    layouts.push_back(layout->offset - base.offset);
  }
  return named(kAsStrided.layouts(layouts));
}

BaseAndView zero_base_and_view(const Attrs& description, const Tensor& like) {
  const auto [view, base] = read_description(description);
  if (!base.is_injective()) {
    fail("backward: cannot follow an in-place change to a tensor whose elements share addresses");
  }
  if (view.extent() > 0 && (view.offset < 0 || view.offset + view.extent() > base.extent())) {
    fail("backward: a view lies outside its base, whose .data has been replaced since");
  }
  const Tensor memory = full({base.extent()}, 0, like->dtype, like->device());
  return {apply_one(as_strided_op, {memory}, describe_view(base, *memory)),
          apply_one(as_strided_op, {memory}, describe_view(view, *memory))};
}

Tensor view(const Tensor& x, const Dims& shape) {
  return apply_one(view_op, {x}, named(kShape.shape(shape)));
}

Tensor reshape(const Tensor& x, const Dims& shape) {
  return apply_one(reshape_op, {x}, named(kShape.shape(shape)));
}

Tensor flatten(const Tensor& x, int64_t first, int64_t last) {
  first = wrap_dim("flatten", first, x->rank());
  last = wrap_dim("flatten", last, x->rank());
  if (first > last) fail("flatten: start_dim ", first, " comes after end_dim ", last);
  if (x->rank() == 0) return view(x, {1});
  if (first == last) return x;
  const std::span<const Dim> sizes = x->shape;
  Dims shape(sizes.first(first));
  shape.push_back(product(sizes.subspan(first, last + 1 - first)));
  shape.append(sizes.subspan(last + 1));
  return reshape(x, shape);
}

Tensor permute(const Tensor& x, const Ints& dims) {
  Ints order;
  for (int64_t dim : dims) order.push_back(wrap_dim("permute", dim, x->rank()));
  return apply_one(permute_op, {x}, named(kPermute.dims(order)));
}

Tensor transpose(const Tensor& x, int64_t a, int64_t b) {
  a = wrap_dim("transpose", a, x->rank());
  b = wrap_dim("transpose", b, x->rank());
  Ints order;
  for (int d = 0; d < x->rank(); ++d) order.push_back(d == a ? b : d == b ? a : d);
  return apply_one(permute_op, {x}, named(kPermute.dims(order)));
}

Tensor expand(const Tensor& x, const Dims& shape) {
  return apply_one(expand_op, {x}, named(kShape.shape(shape)));
}

Tensor squeeze(const Tensor& x, const Ints& dims) {
  const Ints wrapped = wrap_dims("squeeze", dims, x->rank());
  Dims shape;
  for (int d = 0; d < x->rank(); ++d) {
    if (std::ranges::count(wrapped, d) == 0 || x->shape[d] != 1) shape.push_back(x->shape[d]);
  }
  return view(x, shape);
}

Tensor unsqueeze(const Tensor& x, int64_t dim) {
  Dims shape = x->shape;
  shape.insert(wrap_dim("unsqueeze", dim, x->rank() + 1), 1);
  return view(x, shape);
}

Tensor slice(const Tensor& x, int64_t dim, Dim start, Dim stop, int64_t step) {
  dim = existing_dim("slice", x, dim);
  if (step <= 0) fail<ErrorKind::Value>("slice: the step must be positive, got ", step);
  start = slice_bound(start, x->shape[dim]);
  const Dim distance = max(slice_bound(stop, x->shape[dim]) - start, 0);
  step = std::min(step, -Dim::kLowest / 2);
  return apply_one(
      slice_op, {x},
      named(kSlice.dim(dim), kSlice.start(start),
            kSlice.count(floor_divide(distance + (step - 1), step)), kSlice.step(step)));
}

Tensor narrow(const Tensor& x, int64_t dim, Dim start, Dim length) {
  dim = existing_dim("narrow", x, dim);
  if (known_less(x->shape[dim], start) || known_less(start + x->shape[dim], 0)) {
    fail<ErrorKind::Index>("narrow: start ", start, " is out of range for dimension ", dim, " of ",
                           x->shape);
  }
  if (known_less(start, 0)) start = start + x->shape[dim];
  return apply_one(
      slice_op, {x},
      named(kSlice.dim(dim), kSlice.start(start), kSlice.count(length), kSlice.step(1)));
}

Tensor select(const Tensor& x, int64_t dim, Dim index) {
  return apply_one(select_op, {x},
                   named(kSelect.dim(existing_dim("select", x, dim)), kSelect.index(index)));
}

Tensor detach(const Tensor& x, bool silent) {
  return apply_one(detach_op, {x}, named(kDetach.silent(silent)));
}

Tensor as_new(const Tensor& view) { return view->untracked ? detach(view) : view; }

void requires_grad_(const Tensor& x, bool wanted) {
  if (context().body && x->storage->body != context().body) {
    fail<ErrorKind::Trace>(
        "requires_grad_: the body of cond() or while_loop() cannot change a tensor from outside "
        "it");
  }
  if (!x->recorder && !devices_known()) return set_requires_grad(x, wanted);
  apply(requires_grad_op, {x}, named(kRequiresGrad.wanted(wanted)));
}

}  // namespace mg
