// Depthwise 3 x 3 filters on NCHW images, with the pixels in the lanes. A tile is some planes,
// which are read and written where they lie. A stride of 2 is a stride of 1 with three outputs in
// four dropped, or zero: that costs less than taking the input apart.

#include "cpu/simd/planar.h"

#include "cpu/convolution.h"
#include "cpu/epilogue.h"

namespace mg::cpu {
namespace {

constexpr int64_t kTaps = 9;
// In elements. An epilogue finds a tile in L1, and any plane in L2.
constexpr int64_t kTile = 4096, kLargestPlane = 1 << 16;

struct Plan : ConvolutionPlan {
  int64_t size, width, guard;
  bool is_strided;
  Split channels, shares;  // a piece is a block of channels, in a share of the images
  Split tasks;
  int workers;
  // Scratch, in elements.
  int64_t shared_size = 0, weights, bias, worker_size = 0, copy, spaced, result, sums;
};

// Some planes of one image.
class Tile {
 public:
  Tile(const Plan& p, const Call& call, const Convolution& c, float* own, int64_t image,
       int64_t block)
      : p_(p),
        call_(call),
        c_(c),
        own_(own),
        channel_(p.channels.begin(block)),
        count_(p.channels.length(block)),
        first_(image * p.channels.total + channel_) {
    for (const Array* a : {&c.x, &c.y}) {
      const int64_t size = count_ * area(*a), at = first_ * area(*a);
      const int64_t begin = a == &call.out[0] ? at : at + size;  // what follows is read next
      want(wanted_, Elements(*a) + begin, std::min(size, a->numel() - begin));
      if (a == &call.out[0]) want_for_epilogue(wanted_, call, at, size);
    }
  }

  void filter(float* weights, const float* bias) {
    const Array &from = c_.pass == Pass::Forward ? c_.x : c_.y, &to = call_.out[0];
    const bool in_place = !is_half(to.dtype) && area(to) == p_.size;
    float* const result = in_place ? start(to).as<float>() : own_ + p_.result;
    table_.filter({read(from, own_ + p_.copy), result, weights + channel_ * kTaps,
                   bias ? bias + channel_ : nullptr, count_, p_.size, p_.width, &wanted_});
    if (!in_place) {
      const int64_t step = &to == &c_.y && p_.is_strided ? 2 : 1;
      write_block(start(to), result, {count_, area(to), p_.size},
                  {to.shape[2], to.shape[3], step * p_.width}, {to.shape[3], 1, step});
    }
    finish(call_, first_ * area(to), count_ * area(to));
  }

  void correlate(float* sums) {
    table_.correlate({read(c_.x, own_ + p_.copy), read(c_.y, own_ + p_.result), sums, nullptr,
                      count_, p_.size, p_.width, &wanted_});
  }

 private:
  static int64_t area(const Array& a) { return a.shape[2] * a.shape[3]; }
  Elements start(const Array& a) const { return Elements(a) + first_ * area(a); }

  // The planes as the loops take them: in place, or in scratch.
  float* read(const Array& a, float* spare) const {
    const int64_t at = first_ * area(a), size = count_ * area(a);
    const bool spreads = &a == &c_.y && p_.is_strided;
    const bool is_guarded = spreads || (at >= p_.guard && at + size + p_.guard <= a.numel());
    float* planes = start(a).as<float>();
    if (is_half(a.dtype) || !is_guarded) read_block(planes = spare, start(a), {}, {}, {size, 1, 1});
    if (!spreads) return planes;
    for (int64_t i = 0; i < count_; ++i)
      table_.spread(own_ + p_.spaced + i * p_.size, planes + i * area(a), a.shape[2], p_.width);
    return own_ + p_.spaced;
  }

  const Plan& p_;
  const Call& call_;
  const Convolution& c_;
  const PlanarTable& table_ = planar_table();
  float* const own_;
  const int64_t channel_, count_, first_;
  Wanted wanted_;
};

template <Pass pass>
void run(const Call& call) {
  const Plan& p = call.prepared_as<Plan>();
  const Convolution c(pass, call);
  float *const shared = reinterpret_cast<float*>(call.scratch), *const weights = shared + p.weights;
  const float* bias = pass == Pass::Forward ? dense_bias(call.in[2], shared + p.bias) : nullptr;
  if (pass != Pass::WeightGrad) {
    read_block(weights, c.w, {p.channels.total, kTaps, c.w.strides[0]}, {3, 3, c.w.strides[2]},
               {3, 1, c.w.strides[3]});
  }
  for (int64_t i = 0; pass == Pass::InputGrad && i < p.channels.total; ++i)
    std::reverse(weights + i * kTaps, weights + (i + 1) * kTaps);

  const ProductLoops<float>& loops = product_loops<float>();
  parallel_tasks(p.tasks.count, p.workers, [&](int64_t task, int worker) {
    float* const own = shared + p.shared_size + worker * p.worker_size;
    if (p.is_strided && pass != Pass::Forward)
      std::fill_n(own + p.spaced, p.channels.size * p.size, 0.0f);
    for (int64_t piece = p.tasks.begin(task); piece < p.tasks.end(task); ++piece) {
      int64_t share = piece;
      const int64_t block = take_digit(share, p.channels.count);
      if (pass != Pass::WeightGrad) {
        Tile(p, call, c, own, share, block).filter(weights, bias);
        continue;
      }
      const int64_t count = p.channels.length(block) * kTaps;
      std::fill_n(own + p.sums, count * loops.lanes, 0.0f);
      for (int64_t image = p.shares.begin(share); image < p.shares.end(share); ++image)
        Tile(p, call, c, own, image, block).correlate(own + p.sums);
      float ones[kMostLanes];
      std::fill_n(ones, kMostLanes, 1.0f);
      loops.inner({.rows = 1,
                   .columns = count,
                   .depth = loops.lanes,
                   .a = ones,
                   .a_stride = 0,
                   .b = own + p.sums,
                   .b_stride = loops.lanes,
                   .c = weights + share * c.w.numel() + p.channels.begin(block) * kTaps});
    }
  });
  if (pass == Pass::WeightGrad) add_shares(c.w, weights, weights + c.w.numel(), p.shares.count - 1);
}

}  // namespace

std::shared_ptr<const Prepared> plan_planar(const Convolution& c) {
  const ConvAxis height = c.axis(0), width = c.axis(1);
  const int64_t size = height.input * width.input, batch = c.x.shape[0];
  if (!c.is_depthwise() || !c.is_usual_3x3() || size > kLargestPlane || !c.x.is_contiguous() ||
      !c.y.is_contiguous()) {
    return nullptr;
  }
  auto plan = std::make_shared<Plan>();
  Plan& p = *plan;
  const bool sums = c.pass == Pass::WeightGrad;
  p.run = sums                      ? run<Pass::WeightGrad>
          : c.pass == Pass::Forward ? run<Pass::Forward>
                                    : run<Pass::InputGrad>;
  p.size = size, p.width = width.input, p.guard = round_up(p.width, kMostLanes) + 2 * kMostLanes;
  p.is_strided = width.stride == 2;
  p.channels = Split::at_most(c.groups(), kTile / (size + sums * kTaps * kMostLanes));
  // A share is long enough to repay its sums across the lanes.
  const int64_t shares = std::clamp<int64_t>(batch * size / 512, 2, 64);
  p.shares = Split::into(batch, sums ? shares : batch);
  p.tasks = Split::into(p.shares.count * p.channels.count,
                        std::clamp<int64_t>(c.x.numel() / (4 * kTile), 1, 8 * num_threads()));
  p.workers = std::min<int64_t>(p.tasks.count, num_threads());

  p.weights = reserve<float>(p.shared_size, (sums ? p.shares.count : 1) * c.w.numel());
  p.bias = reserve<float>(p.shared_size, c.groups());
  reserve<float>(p.worker_size, p.guard);
  for (int64_t* buffer : {&p.copy, &p.spaced, &p.result})
    *buffer = reserve<float>(p.worker_size, p.channels.size * size + p.guard);
  p.sums = reserve<float>(p.worker_size, sums * p.channels.size * kTaps * kMostLanes);
  p.scratch_bytes = (p.shared_size + p.workers * p.worker_size) * sizeof(float);
  return plan;
}

}  // namespace mg::cpu
