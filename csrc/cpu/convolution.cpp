// With X the runs of Patches (a row per input channel and tap, a column per pixel), W the weights
// (a row per filter) and G the output's gradient, each pass is one Product per block:
//   forward  Y = W X        input gradient  dX += W' G        weight gradient  dW += G X'

#include "cpu/kernels.h"
#include "cpu/patches.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

enum class Pass { Forward, InputGrad, WeightGrad };

// Work is cut further until there are this many pieces, whatever the number of threads.
constexpr int64_t kEnoughPieces = 16;
// The patches and the output-side runs of one block share L2.
constexpr int64_t kPatchBytes = 128 << 10;
constexpr int64_t kRunsBytes = 256 << 10;
// Weights beyond this size do not stay in L2 beside them.
constexpr int64_t kCachedWeightBytes = 256 << 10;
// Pixels in a block: enough to reuse the weights, and few enough for a strip of runs to stay in L1.
constexpr int64_t kFewestPixels = 128, kMostPixels = 640;

struct Plan : Prepared {
  explicit Plan(Patches patches) : patches(std::move(patches)) {}

  Patches patches;
  int64_t groups, channels, filters, taps;  // channels and filters of one group
  Split channel_blocks;
  std::vector<int64_t> offsets;  // of the runs of one block of channels
  int64_t run_stride;            // of output-side runs in scratch
  bool packs_weights;            // in the input gradient, to the end of the run buffer

  // Pieces of work write disjoint results. A piece is one group, one share, and
  //   forward: one pixel block; shares divide the filters
  //   input gradient: all pixel blocks of some images; shares divide the channel blocks
  //   weight gradient: one channel block; shares divide the pixel blocks
  Split shares;
  Split tasks;  // of pieces
  int workers;

  // Scratch, in elements: the shared part, then one part per worker.
  int64_t shared_size = 0, weights = 0, bias = 0;
  int64_t worker_size = 0, patch_buffer = 0, run_buffer = 0;

  int64_t filter_size() const { return channels * taps; }
  int64_t weight_size() const { return groups * filters * filter_size(); }
};

template <class T>
std::shared_ptr<const Prepared> make_plan(Pass pass, const Call& call) {
  const Array& x = pass == Pass::InputGrad ? call.out[0] : call.in[pass == Pass::WeightGrad];
  const Array& w = pass == Pass::WeightGrad ? call.out[0] : call.in[1];
  const Array& y = pass == Pass::Forward ? call.out[0] : call.in[0];
  const auto axis = [&](int d) {
    const Attrs& attrs = call.attrs;
    return ConvAxis{x.shape[2 + d],   y.shape[2 + d],       w.shape[2 + d],
                    attrs.integer(d), attrs.integer(2 + d), attrs.integer(4 + d)};
  };
  const ProductLoops<T>& loops = product_loops<T>();
  const int64_t groups = call.attrs.integer(6), filters = w.shape[0] / groups;
  const int64_t pixels =
      std::clamp<int64_t>(kRunsBytes / sizeof(T) / (filters + 1), kFewestPixels, kMostPixels);
  // An image that fills whole panels is worked on in place. Inner products want long runs.
  const bool merge = pass == Pass::WeightGrad || y.shape[2] * y.shape[3] % loops.panel != 0;

  auto plan = std::make_shared<Plan>(Patches(x.shape[0], axis(0), axis(1), pixels, merge));
  Plan& p = *plan;
  p.groups = groups;
  p.channels = w.shape[1];
  p.filters = filters;
  p.taps = w.shape[2] * w.shape[3];
  p.channel_blocks =
      Split::at_most(p.channels, kPatchBytes / sizeof(T) / (p.patches.channel_size() + 1));
  p.offsets = p.patches.run_offsets(p.channel_blocks.size);
  // An odd number of cache lines, so that the runs fall in different sets.
  p.run_stride = round_up(p.patches.longest_run(), kMostLanes) | kMostLanes;

  p.packs_weights =
      pass == Pass::InputGrad && filters * p.filter_size() * sizeof(T) > kCachedWeightBytes;

  const double work = 1.0 * y.numel() * (p.filter_size() + 1);
  const int64_t worthwhile = std::clamp<double>(work / kTaskWork, 1, 1 << 20);
  const int64_t blocks = p.patches.block_count();
  const int64_t pieces = groups * (pass == Pass::Forward     ? blocks
                                   : pass == Pass::InputGrad ? blocks / p.patches.blocks_per_image()
                                                             : p.channel_blocks.count);
  const int64_t shares = ceil_div(std::min(worthwhile, kEnoughPieces), pieces);
  // Each share of the filters unfolds the input again, so it must not be small.
  p.shares = pass == Pass::Forward     ? Split::into(filters, std::min(shares, filters / 48))
             : pass == Pass::InputGrad ? Split::into(p.channel_blocks.count, shares)
                                       : Split::into(blocks, shares);
  p.tasks = Split::into(pieces * p.shares.count, std::min<int64_t>(worthwhile, 16 * num_threads()));
  p.workers = std::min<int64_t>(p.tasks.count, num_threads());

  const int64_t copies = pass == Pass::WeightGrad ? p.shares.count - 1 : !w.is_contiguous();
  p.weights = reserve<T>(p.shared_size, copies * p.weight_size());
  p.bias = reserve<T>(p.shared_size, w.shape[0]);
  p.patch_buffer = reserve<T>(p.worker_size, p.patches.size(p.channel_blocks.size));
  p.run_buffer =
      reserve<T>(p.worker_size, filters * (p.run_stride + p.packs_weights * kPackedRows));
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(T);
  return plan;
}

// Calls body(piece, patch buffer, run buffer).
template <class T, class Body>
void for_each_piece(const Plan& p, const Call& call, const Body& body) {
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    T* scratch = reinterpret_cast<T*>(call.scratch) + p.shared_size + worker * p.worker_size;
    for (int64_t piece = p.tasks.begin(task); piece < p.tasks.end(task); ++piece) {
      body(piece, scratch + p.patch_buffer, scratch + p.run_buffer);
    }
  });
}

template <class T>
Images<T> channels_of(const Array& array, int64_t first, int64_t count) {
  return {array.as<T>() + first * array.strides[1], array.strides.data(), count};
}

template <class T>
const T* dense_weights(const Array& w, T* spare) {
  if (w.is_contiguous()) return w.as<T>();
  const int64_t taps = w.shape[2] * w.shape[3];
  for (int64_t filter = 0; filter < w.shape[0]; ++filter) {
    copy_block(BlockCopy<T>{spare + filter * w.shape[1] * taps,
                            w.as<T>() + filter * w.strides[0],
                            {w.shape[1], taps, w.strides[1]},
                            {w.shape[2], w.shape[3], w.strides[2]},
                            {w.shape[3], 1, w.strides[3]}});
  }
  return spare;
}

template <class T>
void forward(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  T* shared = reinterpret_cast<T*>(call.scratch);
  const T* weights = dense_weights(call.in[1], shared + p.weights);
  const T* bias = dense_bias(call.in[2], shared + p.bias);
  for_each_piece<T>(p, call, [&](int64_t piece, T* patches, T* runs) {
    const int64_t share = take_digit(piece, p.shares.count), group = take_digit(piece, p.groups);
    const PixelBlock block = p.patches.block(piece);
    const int64_t filter = group * p.filters + p.shares.begin(share);
    const Images<T> y = channels_of<T>(call.out[0], filter, p.shares.length(share));
    const bool in_place = p.patches.is_run(block, y.strides);
    for (int64_t i = 0; i < p.channel_blocks.count; ++i) {
      const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
      p.patches.unfold(block, channels_of<const T>(call.in[0], group * p.channels + channel, count),
                       patches);
      product_loops<T>().outer({.rows = y.channels,
                                .columns = p.patches.run_length(block),
                                .depth = count * p.taps,
                                .a = weights + filter * p.filter_size() + channel * p.taps,
                                .a_stride = p.filter_size(),
                                .b = patches,
                                .b_offsets = p.offsets.data(),
                                .c = in_place ? y.data + block.offset(y.strides) : runs,
                                .c_stride = in_place ? y.strides[1] : p.run_stride,
                                .accumulate = i > 0,
                                .row_bias = bias && i == 0 ? bias + filter : nullptr});
    }
    if (!in_place) p.patches.scatter(block, runs, p.run_stride, y);
  });
}

// Zeroes some channels of the images of a block, in a dense NCHW or channels-last operand.
template <class T>
void clear(const PixelBlock& block, Images<T> x, int64_t pixels, int64_t all_channels) {
  const bool planar = all_channels == 1 || x.strides[1] == pixels;
  for (int64_t image = block.image; image < block.image + block.images; ++image) {
    T* start = x.data + image * x.strides[0];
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
  const Array& dx = call.out[0];
  const T* weights = dense_weights(call.in[1], reinterpret_cast<T*>(call.scratch) + p.weights);
  // Neighbouring blocks of an image add to the same input pixels, so one piece has them all.
  for_each_piece<T>(p, call, [&](int64_t piece, T* patches, T* runs) {
    const int64_t share = take_digit(piece, p.shares.count), group = take_digit(piece, p.groups);
    const auto grad = channels_of<const T>(call.in[0], group * p.filters, p.filters);
    for (int64_t b = 0; b < p.patches.blocks_per_image(); ++b) {
      const PixelBlock block = p.patches.block(piece * p.patches.blocks_per_image() + b);
      p.patches.gather(block, grad, runs, p.run_stride);
      for (int64_t i = p.shares.begin(share); i < p.shares.end(share); ++i) {
        const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
        std::fill_n(patches, count * p.patches.channel_size(), T{});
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
            .accumulate = true};
        p.packs_weights ? outer_packing_a(product, runs + p.filters * p.run_stride)
                        : product_loops<T>().outer(product);
        const Images<T> x = channels_of<T>(dx, group * p.channels + channel, count);
        if (b == 0) clear(block, x, dx.shape[2] * dx.shape[3], dx.shape[1]);
        p.patches.fold(block, patches, x);
      }
    }
  });
}

template <class T>
void weight_grad(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  T* result = call.out[0].as<T>();
  if (call.in[0].numel() == 0) return void(std::fill_n(result, p.weight_size(), T{}));
  // The first share of the pixels sums into the result, and each other one into scratch.
  T* partial_sums = reinterpret_cast<T*>(call.scratch) + p.weights;
  for_each_piece<T>(p, call, [&](int64_t piece, T* patches, T* runs) {
    const int64_t i = take_digit(piece, p.channel_blocks.count);
    const int64_t group = take_digit(piece, p.groups), share = piece;
    const int64_t channel = p.channel_blocks.begin(i), count = p.channel_blocks.length(i);
    const auto grad = channels_of<const T>(call.in[0], group * p.filters, p.filters);
    const auto x = channels_of<const T>(call.in[1], group * p.channels + channel, count);
    T* sums = share == 0 ? result : partial_sums + (share - 1) * p.weight_size();
    for (int64_t b = p.shares.begin(share); b < p.shares.end(share); ++b) {
      const PixelBlock block = p.patches.block(b);
      const int64_t length = p.patches.run_length(block);
      const bool in_place =
          p.patches.is_run(block, grad.strides) && length >= product_loops<T>().lanes;
      if (!in_place) p.patches.gather(block, grad, runs, p.run_stride);
      p.patches.unfold(block, x, patches);
      product_loops<T>().inner({.rows = p.filters,
                                .columns = count * p.taps,
                                .depth = length,
                                .a = in_place ? grad.data + block.offset(grad.strides) : runs,
                                .a_stride = in_place ? grad.strides[1] : p.run_stride,
                                .b = patches,
                                .b_offsets = p.offsets.data(),
                                .c = sums + group * p.filters * p.filter_size() + channel * p.taps,
                                .c_stride = p.filter_size(),
                                .accumulate = b > p.shares.begin(share)});
    }
  });
  if (p.shares.count == 1) return;
  constexpr int64_t grain = 4096;  // a piece of the result stays in L1 while the shares are added
  parallel_for(p.weight_size(), grain, [&](int64_t begin, int64_t end) {
    copy_block(BlockCopy<T>{.to = result + begin,
                            .from = partial_sums + begin,
                            .rows = {p.shares.count - 1, 0, p.weight_size()},
                            .columns = {end - begin, 1, 1},
                            .accumulate = true});
  });
}

template <Pass pass, void (*run_float)(const Call&), void (*run_double)(const Call&)>
constexpr Kernel kKernel = {
    [](const Call& call) { (call.out[0].dtype == DType::Float32 ? run_float : run_double)(call); },
    [](const Call& call) {
      const bool single = call.out[0].dtype == DType::Float32;
      return (single ? make_plan<float> : make_plan<double>)(pass, call);
    }};

}  // namespace

void register_convolution_kernels() {
  register_kernel("conv2d", DeviceType::CPU,
                  kKernel<Pass::Forward, forward<float>, forward<double>>);
  register_kernel("conv2d_input_grad", DeviceType::CPU,
                  kKernel<Pass::InputGrad, input_grad<float>, input_grad<double>>);
  register_kernel("conv2d_weight_grad", DeviceType::CPU,
                  kKernel<Pass::WeightGrad, weight_grad<float>, weight_grad<double>>);
}

}  // namespace mg::cpu
