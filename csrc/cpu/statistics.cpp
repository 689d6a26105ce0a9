#include "cpu/simd/statistics.h"

#include <atomic>

#include "cpu/elementwise.h"
#include "cpu/reduction.h"

namespace mg::cpu {
namespace {

using statistics::Pass;
using statistics::Recipe;
using Frame = statistics::Frame<double>;

Recipe recipe_for(const Call& call, int64_t count) {
  return {call.attrs[kStatistic.kind], call.attrs[kStatistic.parameter].to<double>(), count,
          call.in[0].dtype == DType::Float64};
}

// With several passes, scratch ends with the three parts of the frames.
struct Measurement : Split {
  Measurement(const Call& call, bool stages)
      : Split(call, stages), recipe(recipe_for(call, reduced.count())), frames_at(scratch_bytes) {
    if (recipe.pass_count > 1) scratch_bytes += kept.count() * sizeof(Frame);
  }

  Recipe recipe;
  size_t frames_at;
};

std::shared_ptr<const Prepared> prepare(const Call& call) {
  if (call.in[0].numel() == 0) return std::make_shared<Prepared>();
  auto direct = std::make_shared<Measurement>(call, is_half(call.in[0].dtype));
  const bool will_do = direct->has_dense_tiles() && !direct->has_short_rows();
  return will_do ? direct : std::make_shared<Measurement>(call, true);
}

template <class T>
void measure_nothing(const Call& call) {
  const Recipe recipe = recipe_for(call, 0);
  const double total = Recipe::start(recipe.passes[recipe.pass_count - 1]);
  for (int64_t i = 0; i < call.out[0].numel(); ++i)
    recipe.finish(total, {1, NAN, 0}, call.out[0].as<T>()[i], call.out[1].as<T>()[i]);
}

Frame frame_at(const Frames& frames, int64_t i) {
  return frames.unit ? Frame{frames.unit[i], frames.center[i], frames.rest[i]} : Frame{1, 0, 0};
}

// These two take copies, which can stay in registers. With short rows they are most of the work.
[[gnu::flatten]] void learn(const Recipe recipe, int turn, const Split::Group<double> group,
                            const Frames frames) {
  const Frames known = turn ? frames : Frames();
  for (int64_t i = 0; i < group.count; ++i) {
    Frame frame = frame_at(known, i);
    recipe.learn(recipe.passes[turn], group.totals[i], frame);
    frames.unit[i] = frame.unit, frames.center[i] = frame.center, frames.rest[i] = frame.rest;
  }
}

template <class T>
[[gnu::flatten]] void store(const Recipe recipe, const Split::Group<double> group,
                            const Frames frames, T* __restrict first, T* __restrict second) {
  const auto finish = [&](const Recipe by) {
    for (int64_t i = 0, at = group.offset; i < group.count; ++i, at += group.stride)
      by.finish(group.totals[i], frame_at(frames, i), first[at], second[at]);
  };
  const double order = recipe.kind == Statistic::Norm ? recipe.parameter : 0;
  if (order == 2) {  // vectors take the roots, and the rest is as in a norm that needs none
    static const Loop root = find_loop("sqrt", DType::Float64, DType::Float64);
    const Block totals = dense_block(group.totals, sizeof(double), group.count);
    const Block blocks[] = {totals, totals};
    root(blocks, 1, group.count);
  }
  order == 1 || order == 2 ? finish(Recipe(Statistic::Norm, 1, 0, false)) : finish(recipe);
}

// look(group) sees the totals of the last pass.
template <class T>
void follow(const Recipe recipe, const Call& call, const auto& look) {
  const Measurement& m = call.prepared_as<Measurement>();
  const int64_t outputs = m.kept.count();
  double* const stored = reinterpret_cast<double*>(call.scratch + m.frames_at);
  const auto frames_from = [&](int64_t first) {
    return Frames{stored + first, stored + outputs + first, stored + 2 * outputs + first};
  };
  for (int turn = 0; turn < recipe.pass_count; ++turn) {
    const Pass pass = recipe.passes[turn];
    const MeasureTile loop =
        (m.recipe.wide ? statistic_loops().f64 : statistic_loops().f32)[int(pass)];
    const auto reduce = [&](double* totals, int64_t first, const void* x, const auto& tile) {
      loop(totals, x, tile, turn ? frames_from(first) : Frames(), recipe.parameter);
    };
    const auto finish = [&](const Split::Group<double>& group) {
      const Frames own = recipe.pass_count > 1 ? frames_from(group.first) : Frames();
      if (turn + 1 < recipe.pass_count) return learn(recipe, turn, group, own);
      look(group);
      store(recipe, group, own, call.out[0].as<T>(), call.out[1].as<T>());
    };
    const ReductionLoops& all = reduction_loops();
    const auto* combine = pass == Pass::Largest    ? all.max
                          : pass == Pass::Smallest ? all.min
                                                   : all.sum;
    m.run(call, Recipe::start(pass), reduce, combine[int(DType::Float64)], finish);
  }
}

template <class T>
void measure(const Call& call) {
  if (call.in[0].numel() == 0) return measure_nothing<T>(call);
  const Recipe& recipe = call.prepared_as<Measurement>().recipe;
  if (recipe.wide && recipe.kind == Statistic::Norm && recipe.parameter == 2) {
    // Squares are nearly always in range, and then the pass that finds a unit is spared.
    std::atomic<bool> fits = true;
    follow<T>({recipe.kind, 2, 0, false}, call, [&](const Split::Group<double>& group) {
      if (!std::all_of(group.totals, group.totals + group.count, is_ordinary<double>)) fits = false;
    });
    if (fits) return;
  }
  follow<T>(recipe, call, [](auto&) {});
}

void statistic(const Call& call) {
  dispatch_floating(call.out[0].dtype, [&]<class T>() { measure<T>(call); });
}

}  // namespace

static const Registration kernels([] {
  register_kernel("statistic", DeviceType::CPU, {statistic, prepare, kAllDTypes});
});

}  // namespace mg::cpu
