#include "core/op.h"

#include <map>

namespace mg {
namespace {

std::map<std::string_view, Op*>& registry() {
  static auto& ops = *new std::map<std::string_view, Op*>;
  return ops;
}

std::vector<void (*)()>& registrations() {
  static std::vector<void (*)()> functions;
  return functions;
}

Op& registered(std::string_view name) {
  const auto found = registry().find(name);
  if (found == registry().end()) fail<ErrorKind::Value>("there is no operation named ", name);
  return *found->second;
}

}  // namespace

DType Inference::floats(std::initializer_list<size_t> inputs) const {
  const Tensor& first = in[*inputs.begin()];
  if (!is_floating(first->dtype)) fail("expected a floating-point tensor, got ", first);
  for (size_t i : inputs) {
    if (in[i] && in[i]->dtype != first->dtype) {
      fail("expected one dtype, got ", first, " and ", in[i], "; convert one of them with .to()");
    }
  }
  return first->dtype;
}

Primitive::Primitive(const Op& op) : Op(op) {
  arity = std::ranges::find(inputs, std::string_view(), &Input::name) - inputs;
  is_checked = true;
  if (!registry().emplace(name, this).second) fail("two operations are named ", name);
}

Registration::Registration(void (*function)()) { registrations().push_back(function); }

void Registration::run_all() {
  for (const auto function : registrations()) function();
}

void register_kernel(std::string_view op, DeviceType device, Kernel kernel, Kernel for_halves) {
  registered(op).half_kernels[static_cast<int>(device)] = for_halves;
  registered(op).kernels[static_cast<int>(device)] = kernel;
}

const Op& find_op(std::string_view name) { return registered(name); }

std::vector<const Op*> all_ops() {
  std::vector<const Op*> ops;
  for (const auto& entry : registry()) ops.push_back(entry.second);
  return ops;
}

const Kernel& kernel_of(const Op& op, const Call& call) {
  const int device = static_cast<int>(call.device.type);
  if (!op.kernels[device].run) {
    backend_of(call.device);
    fail<ErrorKind::NotImplemented>(op.name, ": there is no kernel for ", call.device);
  }
  const auto has_halves = [](const Array& a) { return is_half(a.dtype); };
  const bool is_narrow = op.half_kernels[device].run && std::ranges::any_of(call.in, has_halves);
  return is_narrow ? op.half_kernels[device] : op.kernels[device];
}

Cuts cuts_of(const Op& op, const Call& call) {
  if (op.is(kElementwise)) return cuts_along(call, 0, call.out[0].rank());
  return op.cuts ? op.cuts(call) : Cuts();
}

}  // namespace mg
