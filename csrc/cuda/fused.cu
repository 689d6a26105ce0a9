#include "core/fused.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/op.h"
#include "cuda/copies.h"
#include "cuda/elementwise.h"
#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"

// A fused group becomes the source of one kernel, which NVRTC compiles. The source depends on the
// steps and dtypes alone, so it serves every shape and layout.
namespace mg::cuda {
namespace {

static_assert(FusedCode::kMaxOperands == FusedArguments::kMaxOperands);
using Compiled = void (*)(FusedArguments);
using Operands = SmallVector<Array, FusedCode::kMaxOperands>;

constexpr char kFunctions[] =
#include "cuda/functions_source.h"
    ;

// Each step is rounded, as it is in eager mode.
constexpr const char* kOptions[] = {"--std=c++20", "--fmad=false"};

Operands operands_of(const Call& call) {
  Operands operands;
  for (const Array& array : call.out) operands.push_back(array);
  for (const Array& array : call.in) operands.push_back(array);
  return operands;
}

const char* type_name(DType dtype) {
  constexpr const char* names[kDTypeCount] = {
      "unsigned char", "unsigned char", "signed char", "short", "int",
      "long long",     "Float16",       "BFloat16",    "float", "double"};
  return names[static_cast<int>(dtype)];
}

std::string expression(const FusedCode::Step& step, std::span<const DType> dtypes) {
  const DType from = dtypes[step.arguments.back()];
  std::string arguments;
  for (int value : step.arguments) {
    const bool widens = is_half(dtypes[value]) && step.op != "cast";
    arguments += concat(arguments.empty() ? "" : ", ", widens ? "float(v" : "(v", value, ")");
  }
  if (step.op != "cast") {
    const bool is_or = from == DType::Bool && step.op == "add";
    return concat(is_half(step.dtype) ? type_name(step.dtype) : "",
                  "(functions::", is_or ? "bitwise_or" : step.op, "(", arguments, "))");
  }
  return concat("functions::cast<", step.dtype == DType::Bool ? "bool" : type_name(step.dtype),
                ">(", arguments, from == DType::Bool ? " != 0)" : ")");
}

std::string generate(const Call& call, int width) {
  const auto& code = call.attrs.payload_as<FusedCode>();
  std::string loads, steps, stores;
  std::vector<DType> dtypes;
  const auto define = [&](DType dtype, const std::string& value) {
    steps += concat("      const ", type_name(dtype), " v", dtypes.size(), " = ", value, ";\n");
    dtypes.push_back(dtype);
  };
  const auto address = [](DType dtype, size_t i) {
    return concat("static_cast<", type_name(dtype), "*>(a.data[", i, "]) + at[", i, "]");
  };
  for (const Array& input : call.in) {
    const size_t i = call.out.size() + dtypes.size();
    loads += concat("    const auto p", i, " = Pack<", type_name(input.dtype), ", kWidth>::load(",
                    address(input.dtype, i), ", a.strides[0][", i, "]);\n");
    define(input.dtype, concat("p", i, ".at[k]"));
  }
  for (const FusedCode::Step& step : code.steps) define(step.dtype, expression(step, dtypes));
  for (size_t i = 0; i < call.out.size(); ++i) {
    loads += concat("    Pack<", type_name(call.out[i].dtype), ", kWidth> p", i, ";\n");
    steps += concat("      p", i, ".at[k] = v", code.outputs[i], ";\n");
    stores += concat("    p", i, ".store(", address(call.out[i].dtype, i), ");\n");
  }
  // clang-format off
  return concat(R"(
using namespace mg;
using namespace mg::cuda;
template <int kWidth>
__device__ __forceinline__ void map_range(const FusedArguments& a, long long begin, long long end) {
  const long long first = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  for (long long i = begin + first * kWidth; i < end; i += 1ll * gridDim.x * blockDim.x * kWidth) {
    long long at[)", call.in.size() + call.out.size(), R"(] = {};
    a.locate(i, at);
)", loads, R"(#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
)", steps, "    }\n", stores, R"(  }
}
extern "C" __global__ void __launch_bounds__()", kBlock, R"() fused(const FusedArguments a) {
  map_range<)", width, R"(>(a, 0, a.packed);
  map_range<1>(a, a.packed, a.count);
}
)");
  // clang-format on
}

#define MINIGRAD_NVRTC(name) reinterpret_cast<nvrtc::name*>(library_symbol("nvrtc", "nvrtc" #name))

// Machine code, or nothing if this NVRTC is incomplete or does not know the GPU.
std::string compile(const std::string& source, const std::string& architecture) {
  const auto expect = [](nvrtc::Result result) {
    if (result != nvrtc::kSuccess) fail("NVRTC: ", MINIGRAD_NVRTC(GetErrorString)(result));
  };
  nvrtc::Program program = nullptr;
  expect(MINIGRAD_NVRTC(CreateProgram)(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtc::Program, nvrtc::DestroyProgram*> owned(
      &program, MINIGRAD_NVRTC(DestroyProgram));
  const auto read = [&](auto get_size, auto get) {
    size_t size = 0;
    expect(get_size(program, &size));
    std::string bytes(size, 0);
    expect(get(program, bytes.data()));
    return bytes;
  };

  const char* const options[] = {architecture.c_str(), kOptions[0], kOptions[1]};
  const nvrtc::Result result = MINIGRAD_NVRTC(CompileProgram)(program, 3, options);
  if (result == nvrtc::kSuccess)
    return read(MINIGRAD_NVRTC(GetCUBINSize), MINIGRAD_NVRTC(GetCUBIN));
  const std::string log = read(MINIGRAD_NVRTC(GetProgramLogSize), MINIGRAD_NVRTC(GetProgramLog));
  if (result == nvrtc::kCompilationFailed) fail("NVRTC rejected a fused kernel: ", log.c_str());
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    std::fprintf(stderr, "minigrad: programs run unfused, since NVRTC failed: %s\n", log.c_str());
  }
  return {};
}

// Null if there is no compiler. A library belongs to no device, and stays loaded.
Compiled kernel_for(const Call& call, int width) {
  const char* wanted = std::getenv("MINIGRAD_CUDA_NVRTC");
  if ((wanted && std::string_view(wanted) == "0") || !MINIGRAD_NVRTC(CreateProgram)) return nullptr;
  const Gpu::Properties gpu = gpu_of(call.device).properties();
  const std::string architecture = concat("--gpu-architecture=sm_", gpu.major, gpu.minor);
  const std::string body = generate(call, width);

  static std::mutex mutex;
  static auto& kernels = *new std::map<std::string, Compiled>;
  const std::lock_guard lock(mutex);
  if (const auto found = kernels.find(architecture + body); found != kernels.end())
    return found->second;
  int major = 0, minor = 0;
  MINIGRAD_NVRTC(Version)(&major, &minor);
  const std::string source = kFunctions + body;
  const std::string key = concat("NVRTC ", major, ".", minor, " ", architecture, " ", kOptions[0],
                                 " ", kOptions[1], "\n", source);
  const std::string image = cached_code(key, [&] { return compile(source, architecture); });
  cudaKernel_t kernel = nullptr;
  if (!image.empty()) {
    cudaLibrary_t library = nullptr;
    MINIGRAD_CHECK(cudaLibraryLoadData(&library, nvrtc::loadable(image, source), nullptr, nullptr,
                                       0, nullptr, nullptr, 0));
    MINIGRAD_CHECK(cudaLibraryGetKernel(&kernel, library, "fused"));
  }
  // A launch takes this handle in place of a function's address.
  return kernels[architecture + body] = reinterpret_cast<Compiled>(kernel);
}

struct FusedPlan : Prepared {
  Compiled kernel = nullptr;
  FusedArguments arguments = {};
  int width = 8;  // elements of a pack, which has at most 16 bytes

  // Without a kernel, the steps run one by one, and their results lie in the scratch.
  std::vector<const Op*> ops;
  std::vector<size_t> offsets;
  std::vector<int64_t> strides;
};

void plan_steps(const Call& call, FusedPlan& plan) {
  const auto& code = call.attrs.payload_as<FusedCode>();
  int64_t count = 1;
  plan.strides.resize(call.out[0].rank());
  for (int d : fastest_first(call.out[0])) {
    plan.strides[d] = std::exchange(count, count * call.out[0].shape[d]);
  }
  std::vector<size_t> last_use(call.in.size() + code.steps.size());
  for (size_t s = 0; s < code.steps.size(); ++s) {
    for (int value : code.steps[s].arguments) last_use[value] = s;
  }
  for (int value : code.outputs) last_use[value] = code.steps.size();

  for (size_t s = 0; s < code.steps.size(); ++s) {
    const int64_t size = item_size(code.steps[s].dtype);
    size_t dead = 0;
    while (dead < s &&
           (last_use[call.in.size() + dead] > s || item_size(code.steps[dead].dtype) != size))
      ++dead;
    plan.ops.push_back(&find_op(code.steps[s].op));
    plan.offsets.push_back(dead < s ? plan.offsets[dead] : plan.scratch_bytes);
    if (dead < s) last_use[call.in.size() + dead] = code.steps.size();
    if (dead == s) plan.scratch_bytes += ceil_div(count * size, kAlignment) * kAlignment;
  }
}

std::shared_ptr<const Prepared> prepare(const Call& call) {
  const auto plan = std::make_shared<FusedPlan>();
  const Operands operands = operands_of(call);
  for (const Array& array : operands)
    plan->width = std::min<int>(plan->width, 16 / item_size(array.dtype));
  const auto axes = broadcast_axes<FusedCode::kMaxOperands>(operands);
  if (axes.rank <= FusedArguments::kMaxRank) plan->kernel = kernel_for(call, plan->width);
  if (!plan->kernel) return plan_steps(call, *plan), plan;
  plan->arguments.count = axes.count;
  plan->arguments.rank = axes.rank;
  for (int d = 0; d < axes.rank; ++d) {
    plan->arguments.sizes[d] = axes.sizes[d];
    std::ranges::copy(axes.strides[d], plan->arguments.strides[d]);
  }
  return plan;
}

// An output may be an input too, so none is written before the last step.
void run_steps(const Call& call, const FusedPlan& plan) {
  const auto& code = call.attrs.payload_as<FusedCode>();
  const bool ends_in_output = code.outputs.back() + 1 == call.in.size() + code.steps.size();
  SmallVector<Array, FusedCode::kMaxOperands + FusedCode::kMaxSteps> values;
  for (const Array& input : call.in) values.push_back(input);
  for (size_t s = 0; s < code.steps.size(); ++s) {
    SmallVector<Array, 3> in;
    for (int value : code.steps[s].arguments) in.push_back(values[value]);
    values.push_back(ends_in_output && s + 1 == code.steps.size()
                         ? call.out.back()
                         : Array{call.scratch + plan.offsets[s], code.steps[s].dtype, true,
                                 call.out[0].shape, plan.strides, call.device});
    const Kernel& kernel = kernel_of(*plan.ops[s], call);
    kernel.run({.in = in, .out = {&values.back(), 1}, .attrs = call.attrs, .row = kernel.row});
  }
  for (size_t i = 0; i + ends_in_output < call.out.size(); ++i) {
    copy(call.out[i], values[code.outputs[i]]);
  }
}

void run(const Call& call) {
  const auto& plan = call.prepared_as<FusedPlan>();
  if (!plan.kernel) return run_steps(call, plan);
  const Operands operands = operands_of(call);
  FusedArguments arguments = plan.arguments;
  for (size_t i = 0; i < operands.size(); ++i) arguments.data[i] = operands[i].data;
  arguments.packed = packed_count(arguments, operands, plan.width);
  launch(plan.kernel, packed_grid(arguments.count, arguments.packed, plan.width), arguments);
}

}  // namespace

static const Registration kernels([] {
  register_kernel("fused", DeviceType::CUDA, {run, prepare});
});

}  // namespace mg::cuda
