// With X the runs of Patches (a row per input channel and tap, a column per pixel), W the weights
// (a row per filter) and G the output's gradient, each pass is one Product per block:
//   forward  Y = W X        input gradient  dX += W' G        weight gradient  dW += G X'

#include "cpu/convolution.h"

#include "core/op.h"
#include "cpu/epilogue.h"
#include "cpu/patches.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// The patches and the output-side runs of one block share L2.
constexpr int64_t kPatchBytes = 128 << 10;
constexpr int64_t kRunsBytes = 256 << 10;
// Weights beyond this size do not stay in L2 beside them.
constexpr int64_t kCachedWeightBytes = 256 << 10;
// Pixels in a block: enough to reuse the weights, and few enough for a strip of runs to stay in L1.
constexpr int64_t kFewestPixels = 256, kMostPixels = 640;
// An image up to this size may be one block, which spares it unfolding the rows at a cut twice.
constexpr int64_t kWholeImagePixels = 1024;
// Output pixels in all, from which a rearranged copy of the weights costs little beside its use.
constexpr int64_t kManyPixels = 512;

struct Plan : ConvolutionPlan {
  explicit Plan(Patches patches) : patches(std::move(patches)) {}

  Patches patches;
  int64_t groups, channels, filters, taps;  // channels and filters of one group
  Split channel_blocks, filter_blocks;
  std::vector<int64_t> offsets;  // of the runs of one block of channels
  int64_t run_stride;            // of output-side runs in scratch
  bool mirrored;                 // an input gradient that runs as a forward pass
  bool is_pointwise;
  bool copies_weights;
  int64_t partners[2] = {};  // of the inputs, if they are read in pairs
  bool packs_weights;        // in the input gradient, to the end of the run buffer

  // Pieces of work write disjoint results. A piece is one group, one block of filters, and
  //   forward: one pixel block
  //   input gradient: all pixel blocks of some images, and one share of the channel blocks
  //   weight gradient: one channel block, and one share of the pixel blocks
  Split shares;
  Split tasks;  // of pieces
  int workers;

  // Scratch, in elements: the shared part, then one part per worker.
  int64_t shared_size = 0, weights = 0, bias = 0, sums = 0;
  int64_t worker_size = 0, patch_buffer = 0, run_buffer = 0;

  template <class T>
  const ProductLoops<T>& loops() const {
    return product_loops<T>(partners[0]);
  }
  int64_t filter_size() const { return channels * taps; }
  int64_t weight_size() const { return groups * filters * filter_size(); }
};

// The scratch of one worker. It starts with the outline that the patches were last cleared for.
template <class T>
struct Workspace {
  Workspace(const Plan& p, const Call& call, int worker)
      : p(p), start(reinterpret_cast<T*>(call.scratch) + p.shared_size + worker * p.worker_size) {}

  void unfold(const PixelBlock& block, Images x) const {
    if (std::exchange(outline, p.patches.outline(block)) != p.patches.outline(block) &&
        (p.patches.is_padded() || p.patches.has_gaps(block))) {
      std::fill_n(patches, p.patches.size(p.channel_blocks.size), T{});
    }
    p.patches.unfold(block, x, patches);
  }

  const Plan& p;
  T *start, *patches = start + p.patch_buffer, *runs = start + p.run_buffer;
  int64_t& outline = *reinterpret_cast<int64_t*>(start);
};

// Calls body(piece, workspace).
template <class T, class Body>
void for_each_piece(const Plan& p, const Call& call, const Body& body) {
  for (int worker = 0; worker < p.workers; ++worker) Workspace<T>(p, call, worker).outline = -1;
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    const Workspace<T> space(p, call, worker);
    for (int64_t piece = p.tasks.begin(task); piece < p.tasks.end(task); ++piece)
      body(piece, space);
  });
}

Images channels_of(const Array& array, int64_t first, int64_t count, int64_t partner = 0) {
  return {Elements(array, partner) + first * array.strides[1], array.strides.data(), count};
}

// For a block of 1 x 1 filters, whose pixels lie alike in all operands.
void want_block(Wanted& wanted, const Plan& p, int64_t index, Images a) {
  if (!p.is_pointwise || index >= p.patches.block_count() || a.strides[3] != 1 || a.data.partner)
    return;
  if (const PixelBlock block = p.patches.block(index); block.images == 1)
    want(wanted, a.data + block.offset(a.strides), block.columns, a.channels, a.strides[1]);
}

// As [group][filter][channel][tap]. A mirrored pass exchanges the filters and the channels.
template <class T>
const T* dense_weights(const Plan& p, const Array& w, T* spare) {
  if (!p.copies_weights) return w.as<T>();
  const int64_t grain = ceil_div(kTaskSize, p.filter_size() + 1);
  parallel_for(p.groups * p.filters, round_up(grain, kMostLanes), [&](int64_t begin, int64_t end) {
    for (int64_t count; begin < end; begin += count) {
      const int64_t group = begin / p.filters, filter = begin % p.filters;
      count = std::min(end - begin, p.filters - filter);
      const Elements from =
          Elements(w, p.partners[1]) +
          (group * (w.shape[0] / p.groups) * w.strides[0] + filter * w.strides[p.mirrored]);
      const CopyAxis filters = {count, p.filter_size(), w.strides[p.mirrored]};
      const CopyAxis channels = {p.channels, p.taps, w.strides[!p.mirrored]};
      T* const to = spare + begin * p.filter_size();
      if (p.taps == 1) {
        read_block(to, from, {}, filters, channels);
        continue;
      }
      const bool flat = w.strides[2] == w.shape[3] * w.strides[3];
      for (int64_t row = 0; row < (flat ? 1 : w.shape[2]); ++row) {
        read_block(to + row * w.shape[3], from + row * w.strides[2], filters, channels,
                   {flat ? p.taps : w.shape[3], 1, w.strides[3]});
      }
    }
  });
  return spare;
}

// Where a pass sums up its result: in place, unless that would round each sum to 16 bits.
template <class T>
Array sums_for(const Plan& p, const Call& call) {
  Array sums = call.out[0];
  if (is_half(sums.dtype))
    sums.data = reinterpret_cast<T*>(call.scratch) + p.sums, sums.dtype = DType::Float32;
  return sums;
}

template <class T>
void forward(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  T* shared = reinterpret_cast<T*>(call.scratch);
  const T* weights = dense_weights(p, call.in[1], shared + p.weights);
  const T* bias = p.mirrored ? nullptr : dense_bias(call.in[2], shared + p.bias);
  for_each_piece<T>(p, call, [&](int64_t piece, const Workspace<T>& space) {
    const int64_t j = take_digit(piece, p.filter_blocks.count), group = take_digit(piece, p.groups);
    const PixelBlock block = p.patches.block(piece);
    const int64_t filter = group * p.filters + p.filter_blocks.begin(j);
    const Images y = channels_of(call.out[0], filter, p.filter_blocks.length(j));
    const bool in_place = p.patches.is_run(block, y.strides) && !is_half(y.data.dtype);
    for (int64_t i = 0; i < p.channel_blocks.count; ++i) {
      const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
      space.unfold(block,
                   channels_of(call.in[0], group * p.channels + channel, count, p.partners[0]));
      Wanted wanted;
      const int64_t next = (i + 1) % p.channel_blocks.count;
      want_block(wanted, p, piece + (next == 0),
                 channels_of(call.in[0], group * p.channels + p.channel_blocks.begin(next),
                             p.channel_blocks.length(next), p.partners[0]));
      if (next == 0 && p.patches.is_run(block, y.strides)) {
        want_for_epilogue(wanted, call, filter * y.strides[1] + block.offset(y.strides),
                          p.patches.run_length(block), y.channels, y.strides[1]);
      }
      p.loops<T>().outer({.rows = y.channels,
                          .columns = p.patches.run_length(block),
                          .depth = count * p.taps,
                          .a = weights + filter * p.filter_size() + channel * p.taps,
                          .a_stride = p.filter_size(),
                          .b = space.patches,
                          .b_offsets = p.offsets.data(),
                          .c = in_place ? y.data.as<T>() + block.offset(y.strides) : space.runs,
                          .c_stride = in_place ? y.strides[1] : p.run_stride,
                          .accumulate = i > 0,
                          .row_bias = bias && i == 0 ? bias + filter : nullptr,
                          .wanted = &wanted});
    }
    if (!in_place) p.patches.scatter(block, space.runs, p.run_stride, y);
    finish_box(call, {block.image, filter, block.row, block.column},
               {block.images, y.channels, block.rows, block.columns});
  });
}

// Zeroes some channels of the images of a block, in a dense NCHW or channels-last operand.
template <class T>
void clear(const PixelBlock& block, Images x, int64_t pixels, int64_t all_channels) {
  const bool planar = all_channels == 1 || x.strides[1] == pixels;
  for (int64_t image = block.image; image < block.image + block.images; ++image) {
    T* start = x.data.as<T>() + image * x.strides[0];
    if (planar || x.channels == all_channels) {
      std::fill_n(start, x.channels * pixels, T{});
    } else {
      for (int64_t i = 0; i < pixels; ++i) std::fill_n(start + i * all_channels, x.channels, T{});
    }
  }
}

template <class T>
void input_grad(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Array dx = sums_for<T>(p, call);
  const T* weights = dense_weights(p, call.in[1], reinterpret_cast<T*>(call.scratch) + p.weights);
  // Neighbouring blocks of an image add to the same input pixels, so one piece has them all.
  for_each_piece<T>(p, call, [&](int64_t piece, const Workspace<T>& space) {
    T *const patches = space.patches, *const runs = space.runs;
    const int64_t share = take_digit(piece, p.shares.count), group = take_digit(piece, p.groups);
    const auto grad = channels_of(call.in[0], group * p.filters, p.filters, p.partners[0]);
    for (int64_t b = 0; b < p.patches.blocks_per_image(); ++b) {
      const PixelBlock block = p.patches.block(b * p.patches.image_blocks() + piece);
      p.patches.gather(block, grad, runs, p.run_stride);
      for (int64_t i = p.shares.begin(share); i < p.shares.end(share); ++i) {
        const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
        if (p.patches.runs_overlap()) std::fill_n(patches, count * p.patches.channel_size(), T{});
        const Product<T> product = {
            .rows = count * p.taps,
            .columns = p.patches.run_length(block),
            .depth = p.filters,
            .a = weights + group * p.filters * p.filter_size() + channel * p.taps,
            .a_stride = 1,
            .a_step = p.filter_size(),
            .b = runs,
            .b_stride = p.run_stride,
            .c = patches,
            .c_offsets = p.offsets.data(),
            .accumulate = p.patches.runs_overlap()};
        p.packs_weights ? outer_packing_a(p.loops<T>(), product, runs + p.filters * p.run_stride)
                        : p.loops<T>().outer(product);
        const Images x = channels_of(dx, group * p.channels + channel, count);
        if (b == 0) clear<T>(block, x, dx.shape[2] * dx.shape[3], dx.shape[1]);
        p.patches.fold(block, patches, x);
        if (b + 1 < p.patches.blocks_per_image() || dx.data != call.out[0].data) continue;
        finish_box(call, {block.image, group * p.channels + channel, 0, 0},
                   {block.images, count, dx.shape[2], dx.shape[3]});
      }
    }
  });
  add_shares(call.out[0], dx.as<T>(), dx.as<T>(), 0);
}

template <class T>
void weight_grad(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  if (call.in[0].numel() == 0)
    return void(
        std::fill_n(call.out[0].as<char>(), p.weight_size() * item_size(call.out[0].dtype), 0));
  T* result = sums_for<T>(p, call).template as<T>();
  // The first share of the pixels sums into the result, and each other one into scratch.
  T* partial_sums = reinterpret_cast<T*>(call.scratch) + p.weights;
  for_each_piece<T>(p, call, [&](int64_t piece, const Workspace<T>& space) {
    const int64_t i = take_digit(piece, p.channel_blocks.count);
    const int64_t j = take_digit(piece, p.filter_blocks.count);
    const int64_t group = take_digit(piece, p.groups), share = piece;
    const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
    const int64_t filter = group * p.filters + p.filter_blocks.begin(j);
    const auto grad = channels_of(call.in[0], filter, p.filter_blocks.length(j), p.partners[0]);
    const auto x = channels_of(call.in[1], group * p.channels + channel, count, p.partners[1]);
    T* sums = share == 0 ? result : partial_sums + (share - 1) * p.weight_size();
    for (int64_t b = p.shares.begin(share); b < p.shares.end(share); ++b) {
      const PixelBlock block = p.patches.block(b);
      const int64_t length = p.patches.run_length(block);
      const bool in_place = p.patches.is_run(block, grad.strides) &&
                            length >= product_loops<T>().lanes && !is_half(grad.data.dtype);
      if (!in_place) p.patches.gather(block, grad, space.runs, p.run_stride);
      space.unfold(block, x);
      Wanted wanted;
      for (const Images& next : {x, grad}) want_block(wanted, p, b + 1, next);
      p.loops<T>().inner(
          {.rows = grad.channels,
           .columns = count * p.taps,
           .depth = length,
           .a = in_place ? grad.data.template as<T>() + block.offset(grad.strides) : space.runs,
           .a_stride = in_place ? grad.strides[1] : p.run_stride,
           .b = space.patches,
           .b_offsets = p.offsets.data(),
           .c = sums + filter * p.filter_size() + channel * p.taps,
           .c_stride = p.filter_size(),
           .accumulate = b > p.shares.begin(share),
           .wanted = &wanted});
    }
  });
  add_shares(call.out[0], result, partial_sums, p.shares.count - 1);
}

// The size of a block, for a batch of images of `image` output pixels.
int64_t block_pixels(Pass pass, int64_t batch, int64_t image, int64_t pixel_bytes) {
  const int64_t most = image <= kWholeImagePixels ? std::max(image, kMostPixels) : kMostPixels;
  if (pass == Pass::WeightGrad) return most;  // inner products want long runs
  // Only the input gradient holds the runs of all filters at once.
  const int64_t fitting = kRunsBytes / pixel_bytes;
  if (pass == Pass::InputGrad) return std::clamp(fitting, kFewestPixels / 2, most);
  return std::clamp(std::min(fitting, batch * image / kEnoughPieces), kFewestPixels, most);
}

void cut_into_pieces(Plan& p, Pass pass, double work, int64_t item_size) {
  const int64_t worthwhile = std::clamp<double>(work / kTaskWork, 1, 1 << 20);
  const int64_t blocks = p.patches.block_count();
  // 1 x 1 filters have little arithmetic to repay what pieces copy again.
  const int64_t wanted = std::min(worthwhile, kEnoughPieces / (p.is_pointwise ? 4 : 1));
  int64_t pieces = p.groups * (pass == Pass::Forward     ? blocks
                               : pass == Pass::InputGrad ? p.patches.image_blocks()
                                                         : p.channel_blocks.count);
  // Each block of filters unfolds the input again, so it must not be small.
  const int64_t to_fit = std::max<int64_t>(p.filters * p.run_stride * item_size / kRunsBytes, 1);
  const int64_t to_share = std::min(ceil_div(wanted, pieces), p.filters / 48);
  p.filter_blocks = Split::into(p.filters, pass == Pass::Forward      ? std::max(to_fit, to_share)
                                           : pass == Pass::WeightGrad ? to_fit
                                                                      : 1);
  pieces *= p.filter_blocks.count;
  p.shares = Split::into(pass == Pass::Forward     ? 1
                         : pass == Pass::InputGrad ? p.channel_blocks.count
                                                   : blocks,
                         round_up(ceil_div(wanted, pieces), p.is_pointwise && wanted > 1 ? 2 : 1));
  p.tasks = Split::into(pieces * p.shares.count, std::min<int64_t>(worthwhile, 16 * num_threads()));
  p.workers = std::min<int64_t>(p.tasks.count, num_threads());
}

template <class T>
std::shared_ptr<Plan> make_plan(const Convolution& c) {
  ConvAxis height = c.axis(0), width = c.axis(1);
  // With stride 1, the input gradient convolves G with the mirrored filters, which needs neither
  // sums in memory nor folding. Without padding to match, that would be more arithmetic.
  const bool mirrored = c.pass == Pass::InputGrad && c.keeps_size() &&
                        c.y.shape[0] * height.output * width.output >= kManyPixels;
  const Pass pass = mirrored ? Pass::Forward : c.pass;
  const Array &x = mirrored ? c.y : c.x, &y = mirrored ? c.x : c.y, &w = c.w;
  // A 1 x 1 filter takes each image as one long row.
  const auto flat = [](const Array& a) { return a.strides[2] == a.shape[3] * a.strides[3]; };
  const bool is_pointwise =
      c.keeps_size() && height.kernel * width.kernel == 1 && width.input > 1 && flat(x) && flat(y);
  if (is_pointwise) {
    width.input = width.output *= height.output;
    height.input = height.output = 1;
  }
  const int64_t groups = c.groups(), filters = y.shape[1] / groups;
  const int64_t image = height.output * width.output;
  int64_t pixels = block_pixels(pass, x.shape[0], image, filters * sizeof(T));
  // Each of two threads keeps its half of the batch, which is in its cache.
  if (is_pointwise) pixels = std::min(pixels, std::max(x.shape[0] * image / 2, kFewestPixels / 2));
  // An image that fills whole panels is worked on in place.
  const bool merge = pass == Pass::WeightGrad || image % product_loops<T>().panel != 0;

  auto plan = std::make_shared<Plan>(Patches(x.shape[0], height, width, pixels, merge));
  Plan& p = *plan;
  p.run = pass == Pass::Forward     ? forward<T>
          : pass == Pass::InputGrad ? input_grad<T>
                                    : weight_grad<T>;
  p.groups = groups, p.is_pointwise = is_pointwise;
  p.channels = x.shape[1] / groups;
  p.filters = filters;
  p.taps = w.shape[2] * w.shape[3];
  p.channel_blocks = Split::at_most(p.channels, (is_pointwise ? 3 : 1) * kPatchBytes / sizeof(T) /
                                                    (p.patches.channel_size() + 1));
  p.offsets = p.patches.run_offsets(p.channel_blocks.size);
  p.mirrored = mirrored;
  for (auto taps = p.offsets.begin(); mirrored && taps != p.offsets.end(); taps += p.taps) {
    std::reverse(taps, taps + p.taps);
  }
  // An odd number of cache lines, so that the runs fall in different sets.
  p.run_stride = round_up(p.patches.longest_run(), kMostLanes) | kMostLanes;

  p.packs_weights =
      pass == Pass::InputGrad && filters * p.filter_size() * sizeof(T) > kCachedWeightBytes;

  cut_into_pieces(p, pass, 1.0 * y.numel() * (p.filter_size() + 1), sizeof(T));

  p.copies_weights = mirrored || !w.is_contiguous() || is_half(w.dtype);
  const int64_t copies = pass == Pass::WeightGrad ? p.shares.count - 1 : p.copies_weights;
  p.weights = reserve<T>(p.shared_size, copies * p.weight_size());
  p.bias = reserve<T>(p.shared_size, w.shape[0]);
  if (is_half(w.dtype) && pass != Pass::Forward)
    p.sums = reserve<T>(p.shared_size, (pass == Pass::InputGrad ? x : w).numel());
  reserve<T>(p.worker_size, sizeof(int64_t));
  p.patch_buffer = reserve<T>(p.worker_size, p.patches.size(p.channel_blocks.size));
  p.run_buffer = reserve<T>(p.worker_size,
                            p.filter_blocks.size * (p.run_stride + p.packs_weights * kPackedRows));
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(T);
  return plan;
}

// With pairs of bfloat16 for elements, a pass is the same pass over half of the dimension that its
// products sum over: the channels, the filters or the batch.
struct PairedPlan : ConvolutionPlan {
  static int summed(Pass pass, int input) {
    return pass == Pass::Forward || (pass == Pass::InputGrad && input == 0);
  }

  static bool suits(Pass pass, const Call& call) {
    const Convolution c(pass, call);
    const int64_t depth = call.in[0].shape[summed(pass, 0)];
    const auto has_partner = [&](int i) { return call.in[i].strides[summed(pass, i)] > 0; };
    return c.w.dtype == DType::BFloat16 && has_pair_products() && depth > 0 &&
           depth % (pass == Pass::WeightGrad ? 2 : 2 * c.groups()) == 0 && has_partner(0) &&
           has_partner(1) && c.x.strides[3] == 1;
  }

  PairedPlan(Pass pass, const Call& call) : pass(pass) {
    with_pairs(call, [&](const Call& pairs) { plan = make_plan<float>({pass, pairs}); });
    for (int i : {0, 1}) plan->partners[i] = call.in[i].strides[summed(pass, i)];
    scratch_bytes = plan->scratch_bytes;
    run = [](const Call& call) {
      const auto& p = call.prepared_as<PairedPlan>();
      p.with_pairs(call, p.plan->run);
    };
  }

  template <class Body>
  void with_pairs(const Call& call, const Body& body) const {
    Array in[] = {call.in[0], call.in[1], pass == Pass::Forward ? call.in[2] : Array{}};
    int64_t shapes[2][4], strides[2][4];
    for (int i : {0, 1}) {
      std::ranges::copy(in[i].shape, shapes[i]), std::ranges::copy(in[i].strides, strides[i]);
      shapes[i][summed(pass, i)] /= 2, strides[i][summed(pass, i)] *= 2;
      in[i].shape = shapes[i], in[i].strides = strides[i];
    }
    body(Call{in, call.out, call.attrs, plan.get(), call.scratch, {}, nullptr, call.epilogue});
  }

  Pass pass;
  std::shared_ptr<Plan> plan;
};

// 1 x 1 filters on dense channels-last images are a matrix product, with a row per pixel.
struct PointwisePlan : ConvolutionPlan {
  static bool suits(const Convolution& c) {
    return c.groups() == 1 && c.w.shape[2] * c.w.shape[3] == 1 && c.keeps_size() &&
           has_pixel_rows(c.x) && has_pixel_rows(c.y);
  }

  PointwisePlan(Pass pass, const Call& call)
      : pass(pass),
        attrs(named(kMatmul.transpose_a(pass == Pass::WeightGrad),
                    kMatmul.transpose_b(pass == Pass::Forward))) {
    with_matrices(call, [&](const Call& matrices) { product = matmul.prepare(matrices); });
    scratch_bytes = product->scratch_bytes;
    run = [](const Call& call) {
      const auto& p = call.prepared_as<PointwisePlan>();
      p.with_matrices(call, p.matmul.run);
    };
  }

  template <class Body>
  void with_matrices(const Call& call, const Body& body) const {
    Array a[] = {call.in[0], call.in[1], pass == Pass::Forward ? call.in[2] : Array{}, call.out[0]};
    int64_t shapes[4][2], strides[4][2];
    for (int i : {0, 1, 3}) {
      const bool weight = i == (pass == Pass::WeightGrad ? 3 : 1);
      shapes[i][0] = a[i].numel() / a[i].shape[1], shapes[i][1] = a[i].shape[1];
      strides[i][0] = weight ? a[i].strides[0] : a[i].shape[1],
      strides[i][1] = weight ? a[i].strides[1] : 1;
      a[i].shape = shapes[i], a[i].strides = strides[i];
    }
    body(Call{{a, 3}, {a + 3, 1}, attrs, product.get(), call.scratch, {}, nullptr, call.epilogue});
  }

  const Kernel& matmul = find_op("matmul").kernels[static_cast<int>(DeviceType::CPU)];
  Pass pass;
  Attrs attrs;
  std::shared_ptr<const Prepared> product;
};

template <Pass pass>
constexpr Kernel kKernel = {
    [](const Call& call) { call.prepared_as<ConvolutionPlan>().run(call); },
    [](const Call& call) { return plan_winograd({pass, call}, plan_direct(pass, call)); },
    kFloatDTypes};

}  // namespace

std::shared_ptr<const Prepared> plan_direct(Pass pass, const Call& call) {
  const Convolution c(pass, call);
  if (PointwisePlan::suits(c)) return std::make_shared<PointwisePlan>(pass, call);
  if (auto plan = plan_planar(c)) return plan;
  if (auto plan = plan_depthwise(c)) return plan;
  if (PairedPlan::suits(pass, call)) return std::make_shared<PairedPlan>(pass, call);
  if (auto plan = plan_wide(c)) return plan;
  return (c.is_double() ? make_plan<double> : make_plan<float>)(c);
}

static const Registration kernels([] {
  register_kernel("conv2d", DeviceType::CPU, kKernel<Pass::Forward>);
  register_kernel("conv2d_input_grad", DeviceType::CPU, kKernel<Pass::InputGrad>);
  register_kernel("conv2d_weight_grad", DeviceType::CPU, kKernel<Pass::WeightGrad>);
});

}  // namespace mg::cpu
