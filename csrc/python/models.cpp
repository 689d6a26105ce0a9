#include "model/saved.h"
#include "python/binding.h"

namespace mg::python {
namespace {

// The feeds by name, and the fetches.
py::tuple recorded(const SavedModel& saved, ExplicitBuilder& builder, Device place,
                   py::handle keep) {
  const RecordedModel model =
      record_model(saved, builder, place, [&](const Tensor& assertion) { keep(assertion); });
  py::dict feeds;
  for (const auto& [name, feed] : model.feeds) feeds[py::str(name)] = feed;
  return py::make_tuple(feeds, model.fetches);
}

}  // namespace

void define_models(py::module_& module) {
  module.attr("_MODEL_VERSION") = SavedModel::kVersion;
  // `fill` takes a memoryview, and must not keep it.
  module.def("_load_model", [](py::handle fill, int64_t size, ExplicitBuilder& builder,
                               Device place, py::handle keep) {
    const auto read = [&](std::span<std::byte> to) {
      if (!to.empty()) fill(py::memoryview::from_memory(to.data(), to.size()));
    };
    return Typed<"tuple[dict[str, Tensor], list[Tensor]]">(
        recorded(read_model(read, size), builder, place, keep));
  });
  module.def("_check_model", [](const std::string& graph, const py::dict& tensors) {
    SavedModel saved = {SavedModel::kVersion, graph, {}};
    for (const auto& [number, x] : tensors) {
      // Without their elements, which may be on a GPU.
      const Tensor& given = x.cast<Tensor>();
      const Tensor& stand_in = saved.tensors[number.cast<int64_t>()] =
          Tensor::make(*given, given->dtype, Storage::borrow({}, nullptr));
      stand_in->wants_grad = given->wants_grad;
    }
    ExplicitBuilder builder;
    record_model(saved, builder, {}, [](const Tensor&) {});
  });
}

}  // namespace mg::python
