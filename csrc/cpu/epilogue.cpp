#include "cpu/epilogue.h"

#include "core/epilogue.h"
#include "cpu/strided.h"
#include "cpu/thread_pool.h"

namespace mg::cpu {
namespace {

// The operands of a call, as its two parts see them.
struct Parts {
  explicit Parts(const Call& whole)
      : code(whole.attrs.payload_as<EpilogueCode>()),
        call{whole.in.first(code.inputs), {}, code.attrs, nullptr, whole.scratch} {
    const size_t made = code.program.outputs.size();
    if (code.overwritten >= 0) results.push_back(code.result_at(whole.out[code.overwritten]));
    results.append(whole.out.subspan(made));
    call.out = results;
    for (const Array& a : whole.out.first(made)) of_program.push_back(&a);
    of_program.push_back(&results[0]);
    for (const Array& a : whole.in.subspan(code.inputs)) of_program.push_back(&a);
  }

  const EpilogueCode& code;
  SmallVector<Array, 3> results;
  Call call;
  SmallVector<const Array*, FusedCode::kMaxOperands> of_program;  // outputs first
};

struct Plan : Prepared {
  explicit Plan(Parts&& parts)
      : kernel(kernel_of(*parts.code.op, parts.call)),
        program(parts.code.program, parts.of_program, parts.code.overwritten) {
    parts.call.row = kernel.row;
    prepared = kernel.prepare(parts.call);
    scratch_bytes = prepared->scratch_bytes;
    const FusedCode& code = parts.code.program;
    if (parts.code.overwritten == 0 && code.steps.size() == 1 && code.outputs.size() == 1)
      ceiling = ceiling_of(code.steps[0].op);
  }

  Kernel kernel;
  std::shared_ptr<const Prepared> prepared;
  FlatProgram program;
  float ceiling = 0;
};

void run(const Call& whole) {
  const Plan& p = whole.prepared_as<Plan>();
  Parts parts(whole);
  Epilogue epilogue = {p.program, {}, p.ceiling};
  for (void** data = epilogue.data; const Array* a : parts.of_program) {
    *data++ = a->data;
    if (a->data != parts.results[0].data && !is_single(*a)) epilogue.others.push_back(*a);
  }
  Call& call = parts.call;
  call.prepared = p.prepared.get(), call.row = p.kernel.row, call.epilogue = &epilogue;
  p.kernel.run(call);
  if (epilogue.has_run) return;
  parallel_for(call.out[0].numel(), kTaskSize,
               [&](int64_t begin, int64_t end) { finish(call, begin, end - begin); });
}

}  // namespace

void finish_box(const Call& call, std::array<int64_t, 4> corner, std::array<int64_t, 4> sizes) {
  if (!call.epilogue) return;
  struct Axis {
    int64_t size = 1, stride = 0;
  } axes[5] = {{1, 1}};  // from the inside, with those joined that follow each other in memory
  const auto strides = call.out[0].strides;
  const bool is_planar = call.out[0].is_contiguous();
  int64_t first = 0, last = 0;
  for (int d : is_planar ? std::array{3, 2, 1, 0} : std::array{1, 3, 2, 0}) {
    first += corner[d] * strides[d];
    if (strides[d] == axes[last].size * axes[last].stride) {
      axes[last].size *= sizes[d];
    } else if (sizes[d] != 1) {
      axes[++last] = {sizes[d], strides[d]};
    }
  }
  for (int64_t i = 0; i < axes[4].size * axes[3].size; ++i) {
    const int64_t at =
        first + i / axes[3].size * axes[4].stride + i % axes[3].size * axes[3].stride;
    for (int64_t j = 0; j < axes[2].size; ++j)
      finish(call, at + j * axes[2].stride, axes[0].size, axes[1].size, axes[1].stride);
  }
}

static const Registration kernels([] {
  const auto prepare = [](const Call& call) -> std::shared_ptr<const Prepared> {
    return std::make_shared<Plan>(Parts(call));
  };
  register_kernel("with_epilogue", DeviceType::CPU, {run, prepare});
});

}  // namespace mg::cpu
