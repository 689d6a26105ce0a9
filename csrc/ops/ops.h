#pragma once

#include <array>
#include <optional>

#include "core/op.h"
#include "core/statistics.h"

// The functions that users and gradient rules call. They follow PyTorch: they promote, wrap
// dimensions and choose primitives, so that each primitive can stay strict and simple.
namespace mg {

// A borrowed tensor, or a number.
struct Operand {
  Operand(const Tensor& tensor) : tensor(&tensor) {}
  Operand(Scalar number) : number(number) {}
  Operand(double number) : number(number) {}
  Operand(int number) : number(number) {}

  const Tensor* tensor = nullptr;
  Scalar number;
  bool is_number = false;  // the tensor holds a number that differs from run to run
};

// A parameter that may be null, or in Python None.
struct MaybeTensor : Tensor {
  MaybeTensor(Tensor tensor = {}) : Tensor(std::move(tensor)) {}
};

// ---- elementwise.cpp ----

extern Primitive add_op, sub_op, mul_op, div_op, pow_op, floor_divide_op, remainder_op, maximum_op,
    minimum_op, eq_op, ne_op, lt_op, le_op, bitwise_and_op, bitwise_or_op, bitwise_xor_op, neg_op,
    abs_op, floor_op, exp_op, log_op, sqrt_op, sign_op, where_op, trunc_op, tanh_op, sigmoid_op,
    erf_op, erfc_op, expm1_op, log1p_op, sin_op, cos_op;

// ---- promotion.cpp ----

// The dtype that a binary operation computes in.
DType common_dtype(const Op& op, const Operand& a, const Operand& b);
// The operand as a tensor of that dtype, on the device of `other` if it is a number.
Tensor as_tensor(const Operand& operand, DType dtype, const Operand& other);

Tensor unary(const Op& op, const Tensor& x);
Tensor binary(const Op& op, const Operand& a, const Operand& b);
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
Tensor pow(const Operand& base, const Operand& exponent);
// Raises for a number that the base's dtype cannot be raised to.
void check_exponent(DType dtype, const Operand& exponent);

inline Tensor operator+(const Operand& a, const Operand& b) { return binary(add_op, a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return binary(sub_op, a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return binary(mul_op, a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return binary(div_op, a, b); }
inline Tensor operator-(const Tensor& x) { return unary(neg_op, x); }
inline Tensor maximum(const Operand& a, const Operand& b) { return binary(maximum_op, a, b); }
inline Tensor equal(const Operand& a, const Operand& b) { return binary(eq_op, a, b); }
inline Tensor less(const Operand& a, const Operand& b) { return binary(lt_op, a, b); }

// ---- copies.cpp ----

extern Primitive cast_op, copy_op;
extern Op copy_into_view_op;

enum class MemoryFormat { Preserve, Contiguous, ChannelsLast };

// The tensor itself if it has that dtype.
Tensor cast(const Tensor& x, DType dtype);
// For a gradient rule of several steps, which must not round each to 16 bits.
inline Tensor widened(const Tensor& x) { return x ? cast(x, widened(x->dtype)) : x; }
Tensor clone(const Tensor& x, MemoryFormat format = MemoryFormat::Preserve);
// A copy with the strides of `layout` if those are dense, and otherwise contiguous.
Tensor clone_like(const Tensor& x, const Layout& layout);
// The tensor itself if it has that format.
Tensor contiguous(const Tensor& x, MemoryFormat format = MemoryFormat::Contiguous);

// Contiguous `x`, or a copy whose dimensions lie in memory in the order of those of `model`.
Tensor arranged_like(const Tensor& x, const Tensor& model);

void copy_(const Tensor& target, const Operand& source);
// target = op(target), or op(target, other).
void in_place(const Op& op, const Tensor& target);
void in_place(const Op& op, const Tensor& target, const Operand& other);
// For a formula whose gradient reads its result and not x. An eager call then needs no copy.
void overwrite(const Op& op, const Tensor& x, const Tensor& parameter);

// ---- views.cpp ----

extern Primitive slice_op, select_op, as_strided_op, detach_op, requires_grad_op;

Tensor view(const Tensor& x, const Dims& shape);
Tensor reshape(const Tensor& x, const Dims& shape);  // a view if it can be
Tensor flatten(const Tensor& x, int64_t first, int64_t last);
Tensor permute(const Tensor& x, const Ints& dims);
Tensor transpose(const Tensor& x, int64_t a, int64_t b);
Tensor expand(const Tensor& x, const Dims& shape);
Tensor squeeze(const Tensor& x, const Ints& dims);  // those of them that have size 1
Tensor unsqueeze(const Tensor& x, int64_t dim);
Tensor slice(const Tensor& x, int64_t dim, Dim start, Dim stop, int64_t step = 1);  // as Python
Tensor narrow(const Tensor& x, int64_t dim, Dim start, Dim length);
Tensor select(const Tensor& x, int64_t dim, Dim index);
// With `silent`, this is .data: autograd does not notice writes through it.
Tensor detach(const Tensor& x, bool silent = false);
void requires_grad_(const Tensor& x, bool wanted);
// For a view of a temporary, which the user must be free to change like any new tensor.
Tensor as_new(const Tensor& view);

// Where a view lies in its base, as the attributes of as_strided_op and copy_into_view_op.
Attrs describe_view(const Layout& view, const Layout& base);
// A new tensor with the layout of such a base, and that view of it.
struct BaseAndView {
  Tensor base, view;
};
BaseAndView zero_base_and_view(const Attrs& description, const Tensor& like);

// ---- transfer.cpp ----

extern Primitive transfer_op;

// The tensor on that device: itself, if it is there already.
Tensor transfer(const Tensor& x, Device device);
// The first element, for the host to act on.
template <class T>
T value_of(const Tensor& x) {
  return *transfer(alias(x), {})->data_as<T>();
}
// Moves a storage, and so every tensor over it.
void move_storage(Storage& storage, Device device);

// ---- creation.cpp ----

// Attrs::device for an operation with kCreates.
Device creation_device(Device device);
Tensor full(const Dims& shape, Scalar value, DType dtype, Device device = {});
Tensor full_like(const Tensor& x, Scalar value);
Tensor arange(Scalar start, Scalar stop, Scalar step, DType dtype, Device device = {});
extern Primitive cat_op;
// See core/growth.h.
bool grow_in_place(const Inputs& parts, const Attrs& attrs, Tensors& results);
Tensor cat(const Tensors& parts, int64_t dim);
Tensor stack(const Tensors& parts, int64_t dim);
// Raises for `op` if a size is negative, or if there are too many.
void check_shape(std::string_view op, const Dims& shape);

// ---- checks.cpp ----

// `value`, once all of `condition` is known to hold. Otherwise raises `error`, in any mode.
Tensor checked(const Tensor& value, const Tensor& condition, const Error& error);

// ---- random.cpp ----

// A generator's state is an int64 tensor: the seed and the number of ticks taken. Where a function
// takes a state, null stands for the default one. States and keys are on the host, so that one
// generator serves all devices.
extern Primitive random_tick_op, dropout_op;

Tensor make_random_state(uint64_t seed, uint64_t tick = 0);
const Tensor& default_random_state();
// The key for one random operation.
Tensor random_tick(const Tensor& state = {});
// A new state, whose draws depend on the key alone.
Tensor random_fork(const Tensor& key);

Tensor uniform(const Dims& shape, double low, double high, DType dtype, const MaybeTensor& state,
               Device device = {});
Tensor normal(const Dims& shape, double mean, double deviation, DType dtype,
              const MaybeTensor& state, Device device = {});
Tensor randint(const Dims& shape, Dim low, Dim high, DType dtype, const MaybeTensor& state,
               Device device = {});
Tensor randperm(Dim count, const MaybeTensor& state, Device device = {});
Tensor dropout(const Tensor& x, double p, bool training);

// ---- reductions.cpp ----

extern Primitive amax_op, amin_op, argmax_op, argmin_op;

// No dimensions means all of them.
Tensor sum(const Tensor& x, const Ints& dims = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Ints& dims = {}, bool keepdim = false);
Tensor extremum(const Op& op, const Tensor& x, const Ints& dims, bool keepdim);
Tensor extreme_position(const Op& op, const Tensor& x, std::optional<int64_t> dim, bool keepdim);
inline Tensor argmax(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  return extreme_position(argmax_op, x, dim, keepdim);
}
Tensor reduce(const Op& op, const Tensor& x, const Ints& dims, bool keepdim);  // of kReduce
// The two results of core/statistics.h, of which only the first has a history. They are float64 if
// x or `dtype` is, and otherwise float32. Errors speak of `name`.
Tensors statistic(std::string_view name, Statistic kind, const Tensor& x, const Ints& dims,
                  bool keepdim, double parameter = 0, DType dtype = DType::Float32);
// Undoes the broadcast of a tensor of this shape.
Tensor sum_to(const Tensor& x, const Dims& shape);

// ---- losses.cpp ----

Tensor softmax(const Tensor& x, int64_t dim);
Tensor log_softmax(const Tensor& x, int64_t dim);
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, const Tensor& weight,
                Reduction reduction, int64_t ignore_index);

// ---- matmul.cpp ----

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias);

// ---- convolution.cpp ----

Tensor conv2d(const Tensor& x, const Tensor& weight, const MaybeTensor& bias, Pair stride,
              Pair padding, Pair dilation, int64_t groups);

// ---- pooling.cpp ----

// The maxima, and their int32 positions within each plane.
Tensors max_pool2d(const Tensor& x, Pair kernel, Pair stride, Pair padding, Pair dilation,
                   bool ceil_mode);

// ---- normalization.cpp ----

extern Primitive batch_norm_op;

// Moves them by `momentum`, a number or a 0-d tensor, towards those of `count` values.
void update_running_statistics(const Tensor& running_mean, const Tensor& running_var,
                               const Tensor& mean, const Tensor& deviation, Dim count,
                               const Operand& momentum);
// While training, that is done for the batch.
Tensor batch_norm(const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
                  const MaybeTensor& weight, const MaybeTensor& bias, bool training,
                  const Operand& momentum, double eps);

// ---- indexing.cpp ----

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index);
Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
               bool accumulate);
Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index);
// NumPy's indexing by integer tensors, which broadcast together. indices[d] is for dimension d;
// a null one keeps its dimension whole.
Tensor index(const Tensor& x, const Tensors& indices);
// x[indices] = values, at the cost of what it writes if autograd is not involved.
void put_(const Tensor& x, const Tensors& indices, Tensor values);
// A row of coordinates for each element that is not zero. Its shape makes it eager only.
Tensor nonzero(const Tensor& x);

// ---- optimizers.cpp ----

// One parameter's share of a fused update. A slot that the settings do not need is empty.
struct UpdateTarget {
  Tensor parameter;
  Gradient grad;
  Tensors state;  // the step count, then the slots
};
struct UpdateGroup {
  Tensor rate, settings;
  std::vector<UpdateTarget> targets = {};
};
// Updates all groups, on all their devices, or raises and changes nothing.
void optimizer_update(const Op& op, std::span<const UpdateGroup> groups);

}  // namespace mg
