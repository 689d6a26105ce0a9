#pragma once

#include "core/schema.h"

// The attributes of the operations that have kernels or that passes look into. Others declare
// theirs beside their Op. Saved models hold these names.
namespace mg {

struct Along : Schema {
  Field<int64_t> dim = axis("dim");
};
inline constexpr Along kAlong;

// ---- Views and copies ----

inline constexpr struct Slice : Along {
  Field<Dim> start = length("start"), count = length("length");
  Field<int64_t> step = integer("step", 1, 0x1p61);
} kSlice;

inline constexpr struct Selection : Along {
  Field<Dim> index = length("index");  // negative from the end
} kSelect;

inline constexpr struct RequiresGrad : Schema {
  Field<bool> wanted = flag("wanted");
} kRequiresGrad;

inline constexpr struct Cast : Schema {
  // The result's dimensions, fastest first. With none, they lie as the input's do.
  List<int64_t> order = list("order", Attribute::kOrder, 0);
  Field<DType> dtype = result_dtype();
} kCast;

inline constexpr struct Copying : Schema {
  // The source was computed from the target, whose old history then needs no gradient of its own.
  Field<bool> from_target = flag("from_target");
} kCopy;

inline constexpr struct Flip : Schema {
  List<int64_t> dims = list("dims", Attribute::kAxis);
} kFlip;

// ---- Creation ----

template <DTypes kDTypes>
struct Created : Schema {
  List<Dim> shape = lengths("shape");
  Field<DType> dtype = result_dtype(kDTypes);
};
inline constexpr Created<kAllDTypes> kCreated;

inline constexpr struct Full : Created<kAllDTypes> {
  Field<Scalar> value = number("value");
} kFull;

inline constexpr struct Arange : Created<kAllDTypes & ~set_of(DType::Bool)> {
  Field<Scalar> start = number("start"), step = number("step");
} kArange;

inline constexpr struct UniformDraw : Created<kFloatDTypes> {
  Field<Scalar> low = number("low"), high = number("high");
} kUniform;

inline constexpr struct NormalDraw : Created<kFloatDTypes> {
  Field<Scalar> mean = number("mean"), deviation = number("std");
} kNormal;

inline constexpr struct IntegerDraw : Created<kAllDTypes> {
  Field<Scalar> low = declare<Scalar>({"low", Attribute::kSize});
  Field<Scalar> high = declare<Scalar>({"high", Attribute::kSize});
} kRandint;

inline constexpr struct Dropout : Schema {
  Field<double> p = real("p", 0, 1);
} kDropout;

// ---- Indexing and ordering ----

inline constexpr struct Gathering : Along {
  Field<bool> whole_slices = flag("whole_slices");  // the index repeats a vector: index_select()
} kGather;

inline constexpr struct Scattering : Along {
  Field<bool> accumulate = flag("accumulate");
} kScatter;

inline constexpr struct Put : Along {
  Field<int64_t> last_dim = axis("last_dim");  // the index addresses all from `dim` to this as one
} kPut;

inline constexpr struct WrapIndex : Schema {
  Field<Dim> bound = length("size");
  Field<int64_t> dim = integer("dim");  // for messages
  Field<bool> negative = flag("allow_negative");
} kWrapIndex;

inline constexpr struct Recurrence : Along {
  Field<bool> reverse = flag("reverse");
  Field<int64_t> start = integer("start", 0, 1);  // what comes before the first result
} kScan;

inline constexpr struct Argsort : Along {
  Field<bool> descending = flag("descending");
  Field<Dim> first = length("first"), count = length("count");  // the ranks that it gives
} kArgsort;

inline constexpr struct Search : Schema {
  Field<bool> right = flag("right");  // a value goes after its equals
} kSearch;

// ---- Reductions and losses ----

struct Reducing : Schema {
  Field<bool> keepdim = flag("keepdim");
  List<int64_t> dims = list("dims", Attribute::kAxis);
};
inline constexpr Reducing kReduce;

inline constexpr struct Summing : Reducing {
  Field<Dim> divisor = length("divisor");  // so that a mean is right though its sum would overflow
} kSum;

enum class Statistic { Sum, NanSum, Mean, Variance, Deviation, Norm, NanMean };
inline constexpr std::string_view kStatistics = "sum nansum mean var std norm nanmean";

inline constexpr struct Measuring : Reducing {
  Field<Statistic> kind = choice<Statistic>("kind", kStatistics);
  // The order of a norm, or what a variance takes off the count.
  Field<Scalar> parameter = number("parameter");
  Field<DType> dtype = result_dtype(set_of(DType::Float32, DType::Float64));
} kStatistic;

enum class Reduction { None, Mean, Sum };
inline constexpr std::string_view kReductions = "none mean sum";

struct NllLoss : Schema {
  Field<Reduction> reduction = choice<Reduction>("reduction", kReductions);
  Field<int64_t> ignore_index = integer("ignore_index");
};
inline constexpr NllLoss kNllLoss;

// ---- Layers ----

inline constexpr struct Matmul : Schema {
  // Whether an operand has its last two dimensions exchanged.
  Field<bool> transpose_a = flag("transpose_a"), transpose_b = flag("transpose_b");
} kMatmul;

struct Conv2d : Schema {
  Field<Pair> stride = window("stride"), padding = window("padding", 0);
  Field<Pair> dilation = window("dilation");
  Field<int64_t> groups = window<int64_t>("groups");
};
inline constexpr Conv2d kConv2d;

inline constexpr struct PackedWeights : Schema {
  Field<bool> winograd = flag("winograd");
  Field<DType> dtype = result_dtype(kFloatDTypes);  // of the layer
} kPacking;

struct MaxPool2d : Schema {
  Field<Pair> kernel_size = window("kernel_size"), stride = window("stride");
  Field<Pair> padding = window("padding", 0), dilation = window("dilation");
  Field<bool> ceil_mode = flag("ceil_mode");
};
inline constexpr MaxPool2d kMaxPool2d;

struct AvgPool : Along {
  enum Divisor { kWithoutPadding, kWithPadding, kOne };

  Field<int64_t> kernel_size = window<int64_t>("kernel_size"), stride = window<int64_t>("stride");
  Field<int64_t> padding = window<int64_t>("padding", 0);
  Field<bool> ceil_mode = flag("ceil_mode");
  Field<Divisor> divisor = choice<Divisor>("divisor", "without_padding with_padding one");
};
inline constexpr AvgPool kAvgPool;

struct Resize : Along {
  enum Method { kArea, kNearest, kNearestExact, kLinear, kCubic, kSmoothLinear, kSmoothCubic };

  Field<Dim> outputs = length("size");
  Field<Method> method = choice<Method>(
      "method", "area nearest nearest-exact linear cubic smooth-linear smooth-cubic");
  Field<bool> align_corners = flag("align_corners");
  Field<double> scale_factor = real("scale_factor", 0);  // 0 for the ratio of the sizes
};
inline constexpr Resize kResize;

struct BatchNormalization : Schema {
  Field<bool> training = flag("training");
  Field<double> eps = real("eps");
};
inline constexpr BatchNormalization kBatchNorm;

// Each image by itself, with the statistics of each group of channels.
inline constexpr struct GroupNormalization : BatchNormalization {
  Field<int64_t> groups = window<int64_t>("groups");
} kGroupNorm;

struct LayerNormalization : Schema {
  Field<bool> centred = flag("centred");          // whether to subtract the mean
  List<Dim> shape = lengths("normalized_shape");  // the last sizes of the input
  Field<double> eps = real("eps");
};
inline constexpr LayerNormalization kLayerNorm;

inline constexpr struct Attending : Schema {
  Field<bool> is_causal = flag("is_causal");
  Field<Scalar> scale = number("scale");
} kAttention;

inline constexpr struct DropoutAttending : Attending {
  Field<double> p = real("p", 0, 1);
} kDropoutAttention;

// ---- Programs ----

inline constexpr struct Emission : Schema {
  Field<int64_t> event = integer("event");
  List<int64_t> tensors = list("tensors", Attribute::kInteger);  // in a graph: which each input is
} kEmit;

// For an operation whose payload has programs: the values of the free sizes that those mention.
inline constexpr struct BoundSizes : Schema {
  List<Dim> sizes = lengths("sizes");
} kBoundSizes;

inline constexpr struct HostCalling : Schema {
  List<Dim> leading = lengths("leading");  // sizes that the result has before those of the input
  Field<bool> is_due = flag("is_due");     // a run makes the call even if no fetch needs it
} kHostCall;

}  // namespace mg
