#include "model/model.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "core/context.h"
#include "model/saved.h"
#include "ops/ops.h"

namespace mg {

struct Model::Parts {
  std::vector<Input> inputs;
  std::vector<size_t> needed;  // of those, by the job
  Job job;
  Device device;
  bool has_state = false;  // that a run changes, so that runs take turns
  std::mutex turn;
};

namespace {

SavedModel read_file(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  struct stat status;
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) fail("it is not a regular file");
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  if (!file || !exists) fail(std::string(std::strerror(errno)));
  const auto read = [&](std::span<std::byte> to) {
    if (!to.empty() && std::fread(to.data(), 1, to.size(), file.get()) < to.size())
      fail("its data is truncated or corrupt");
  };
  return read_model(read, status.st_size);
}

}  // namespace

Model Model::load(const std::string& path, Device device) {
  Model model;
  Parts& parts = *(model.parts_ = std::make_shared<Parts>());
  parts.device = resolved(device);
  ExplicitBuilder builder;
  RecordedModel recorded;
  try {
    const auto keep = [&](const Tensor& assertion) { builder.emit(0, {assertion}); };
    recorded = record_model(read_file(path), builder, parts.device, keep);
    parts.job = builder.make_job(recorded.fetches);
  } catch (const Error& error) {
    const bool is_files = error.kind != ErrorKind::OutOfMemory;
    throw Error(is_files ? ErrorKind::Value : error.kind,
                concat("Model::load: cannot read ", path, ": ", error.what()));
  }
  std::map<int, size_t> positions;  // by value
  for (const auto& [name, feed] : recorded.feeds) {
    positions[feed->value] = parts.inputs.size();
    parts.inputs.push_back({name, feed->dtype, {}});
    for (Dim n : feed->shape) parts.inputs.back().shape.push_back(n.is_free() ? -1 : n.value());
  }
  const Executable& code = *parts.job.executable;
  for (size_t i = 0; i < parts.job.sources.size(); ++i) {
    if (!parts.job.sources[i]) parts.needed.push_back(positions.at(code.program.inputs[i]));
    parts.has_state |= parts.job.sources[i] && code.written[i];
  }
  return model;
}

const std::vector<Model::Input>& Model::inputs() const { return parts_->inputs; }

Tensors Model::run(const Tensors& inputs) const {
  Parts& parts = *parts_;
  if (inputs.size() != parts.inputs.size() || std::ranges::count(inputs, Tensor()))
    fail<ErrorKind::Value>("Model::run: expected ", parts.inputs.size(), " tensors, got ", inputs);
  Tensors feeds;
  for (size_t i : parts.needed) feeds.push_back(inputs[i]);
  const auto turn = parts.has_state ? std::unique_lock(parts.turn) : std::unique_lock<std::mutex>();
  const Scoped plain(context(), {.grad_enabled = false});
  std::vector<Event> events;
  parts.job.run(feeds, events, run_plan, parts.device);
  return std::move(events.back().tensors);
}

}  // namespace mg
