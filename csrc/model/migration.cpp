// Version 1 listed attributes by position, as `ints`, `scalars` and a `dtype`.

#include "model/saved.h"

namespace mg {
namespace {

// The ints, and after a slash the scalars. A name ends with how many it takes, if that is not 1.
constexpr std::pair<std::string_view, std::string_view> kOrders[] = {
    {"view reshape expand", "shape:*"},
    {"permute flip", "dims:*"},
    {"contiguous", "order:*"},
    {"cast", "order:* dtype"},
    {"slice", "dim start length step"},
    {"select", "dim index"},
    {"diagonal", "dim1 dim2 offset"},
    {"unfold", "dim size step"},
    {"detach", "silent"},
    {"requires_grad_", "wanted"},
    {"copy_", "from_target:*"},
    {"full", "shape:* dtype / value"},
    {"arange", "shape:* dtype / start step"},
    {"cat softmax log_softmax", "dim"},
    {"gather", "dim whole_slices"},
    {"scatter", "dim accumulate"},
    {"wrap_index", "size dim allow_negative"},
    {"matmul", "transpose_a transpose_b"},
    {"conv2d", "stride:2 padding:2 dilation:2 groups"},
    {"conv2d_input_grad", "stride:2 padding:2 dilation:2 groups shape:*"},
    {"max_pool2d", "kernel_size:2 stride:2 padding:2 dilation:2 ceil_mode"},
    {"avg_pool", "dim kernel_size stride padding ceil_mode divisor"},
    {"resize", "dim size method align_corners / scale_factor"},
    {"batch_norm", "training / eps"},
    {"layer_norm", "centred normalized_shape:* / eps"},
    {"attention", "is_causal / scale"},
    {"nll_loss", "reduction ignore_index"},
    {"sum amax amin argmax argmin prod", "keepdim dims:*"},
    {"scan", "dim reverse start"},
    {"argsort", "dim descending first count"},
    {"searchsorted", "right"},
    {"uniform randint", "shape:* dtype / low high"},
    {"normal", "shape:* dtype / mean std"},
    {"randperm", "shape:* dtype"},
    {"dropout", "/ p"},
    {"gradients", "targets"}};
constexpr std::pair<std::string_view, std::string_view> kChoices[] = {
    {"divisor", "without_padding with_padding one"},
    {"method", "area nearest nearest-exact linear cubic"},
    {"reduction", "none mean sum"}};

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  for (; !text.empty(); text.remove_prefix(std::min(text.size(), words.back().size() + 1)))
    words.push_back(text.substr(0, text.find(' ')));
  return words;
}

std::vector<std::string_view> look_up(const auto& table, std::string_view name) {
  for (const auto& [names, text] : table) {
    if (std::ranges::count(words_of(names), name)) return words_of(text);
  }
  return {};
}

Json named_attributes(const Json& at) {
  Json attrs(Json::Object{});
  std::span<const Json> lists[] = {at["ints"].as<Json::List>(), at["scalars"].as<Json::List>()};
  std::span<const Json>* items = lists;
  for (const std::string_view word : look_up(kOrders, at["op"].as<std::string>())) {
    const std::string_view name = word.substr(0, word.find(':'));
    if (word == "/" || word == "dtype") {
      word == "/" ? void(++items) : attrs.set(name, at["dtype"]);
      continue;
    }
    const size_t count = word == name ? 1 : word.back() == '*' ? items->size() : word.back() - '0';
    if (count > items->size()) fail<ErrorKind::Value>("the attribute '", name, "' is missing");
    Json value =
        word == name ? (*items)[0] : Json(Json::List(items->begin(), items->begin() + count));
    if (const auto choices = look_up(kChoices, name); !choices.empty()) {
      if (uint64_t(value.as<int64_t>()) >= choices.size())
        fail<ErrorKind::Value>(name, " cannot be ", value);
      value = Json(std::string(choices[value.as<int64_t>()]));
    }
    attrs.set(name, std::move(value));
    *items = items->subspan(count);
  }
  if (!lists[0].empty() || !lists[1].empty())
    fail<ErrorKind::Value>(at, " has too many attributes");
  return attrs;
}

}  // namespace

bool is_only_in_version_1(std::string_view op) {
  return std::ranges::count(
      words_of("frac gate huber leak leaky_relu_in_place relu6_in_place rsqrt square"), op);
}

void migrate_from_version_1(Json& graph) {
  for_each_instruction(graph, [](Json& at) {
    Json attrs = named_attributes(at);
    if (at["op"].is("flip")) {  // it had a flag for each dimension
      Json::List dims;
      for (int64_t dim = 0; const Json& flag : attrs["dims"].as<Json::List>()) {
        if (flag.as<int64_t>()) dims.emplace_back(dim);
        ++dim;
      }
      attrs.set("dims", Json(std::move(dims)));
    }
    if (at["op"].is("copy_"))
      attrs.set("from_target", Json(!attrs["from_target"].as<Json::List>().empty()));
    if (at["op"].is("sum")) attrs.set("divisor", Json(int64_t{1}));
    // Only the form that overwrites its input had that name.
    if (at["op"].is("leaky_relu")) at.set("op", Json(std::string("leaky_relu_in_place")));
    at.set("attrs", std::move(attrs));
  });
}

}  // namespace mg
