#include "model/model.h"

#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <thread>

#include "model/saved.h"
#include "ops/ops.h"
#include "tests/check.h"

namespace mg {
namespace {

using testing::raises;

// Each has every primitive, with control flow, and takes x, labels and images of any batch.
const std::string kModels[] = {FIXTURES "/model-1.safetensors", FIXTURES "/model-2.safetensors"};

Tensors feeds(int64_t batch) {
  return {full({batch, 4}, 0.5, DType::Float32), full({batch}, 1, DType::Int64),
          full({batch, 1, 7, 4}, 0.25, DType::Float32)};
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return a->shape == b->shape && !std::memcmp(a->data(), b->data(), byte_size(a->shape, a->dtype));
}

std::string contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

SavedModel read_from(std::string_view bytes) {
  const auto read = [&](std::span<std::byte> to) {
    CHECK(to.size() <= bytes.size());
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(to.data()), to.size()));
  };
  return read_model(read, bytes.size());
}

TEST(threads_run_one_model_at_several_sizes) {
  const Model model = Model::load(kModels[0]);
  CHECK(model.inputs().size() == 3 && model.inputs()[0].name == "x");
  CHECK(model.inputs()[1].dtype == DType::Int64 && model.inputs()[1].shape == Ints{-1});
  Tensors results[3];
  std::vector<std::thread> threads;
  for (int i = 0; i < 3; ++i)
    threads.emplace_back([&, i] { results[i] = model.run(feeds(2 + i)); });
  for (std::thread& thread : threads) thread.join();
  for (int i = 0; i < 3; ++i) {
    const Tensors alone = model.run(feeds(2 + i));
    CHECK(alone[0]->shape[1] == 2 + i && same_bits(alone[0], results[i][0]));
    CHECK(same_bits(alone.back(), results[i].back()));
  }
}

TEST(a_model_names_what_is_wrong) {
  CHECK(raises(ErrorKind::Value, "No such file", [] { Model::load(FIXTURES "/absent"); }));
  CHECK(raises(ErrorKind::Value, "not a regular file", [] { Model::load(FIXTURES); }));
  CHECK(raises(ErrorKind::Value, "holds no model",
               [] { Model::load(FIXTURES "/model-2-expected.safetensors"); }));
  std::string bytes = contents(kModels[1]);
  CHECK(raises(ErrorKind::Value, "truncated", [&] { read_from(bytes.substr(0, 60000)); }));
  bytes.back() ^= 1;
  CHECK(raises(ErrorKind::Value, "checksum", [&] { read_from(bytes); }));

  const Model model = Model::load(kModels[0]);
  Tensors given = feeds(2);
  given[0] = full({2, 5}, 0, DType::Float32);
  CHECK(raises(ErrorKind::Value, "'x'", [&] { model.run(given); }));
  CHECK(raises(ErrorKind::Value, "expected 3 tensors", [&] { model.run({}); }));
}

// Mostly whole tokens, so that the text stays JSON and the change reaches what reads it.
void mutate(std::string& text, size_t begin, size_t end, std::mt19937& random) {
  static constexpr std::string_view kTokens[] = {"0",
                                                 "1",
                                                 "2",
                                                 "3",
                                                 "-1",
                                                 "7",
                                                 "536870911",
                                                 "4611686018427387904",
                                                 "9223372036854775807",
                                                 "-9223372036854775808",
                                                 "99999999999999999999",
                                                 "1e999",
                                                 "0.5",
                                                 "NaN",
                                                 "null",
                                                 "true",
                                                 "[]",
                                                 "{}",
                                                 "\"\"",
                                                 "[\"size\",\"x\",0]",
                                                 "\"\\ud800\"",
                                                 "\"\\u",
                                                 "[[[[",
                                                 "\xff"};
  const size_t at = begin + random() % (end - begin);
  const size_t first = std::min(text.find_first_of("0123456789", at), end);
  const size_t last = std::min(text.find_first_not_of("0123456789", first), end);
  switch (random() % 8) {
    case 0:
      text[at] = random();
      break;
    case 1:
      text.erase(at, random() % 40);
      break;
    case 2:
      text.insert(at, text.substr(begin + random() % (end - begin), random() % 40));
      break;
    default:
      text.replace(first, last - first, kTokens[random() % std::size(kTokens)]);
  }
}

// The build with sanitizers is what gives this its teeth. MINIGRAD_FUZZ asks for more rounds.
TEST(a_changed_file_is_refused_or_read) {
  const char* const asked = std::getenv("MINIGRAD_FUZZ");
  const int rounds = asked ? std::atoi(asked) : 100;
  std::mt19937 random(rounds);
  int refused = 0;
  const auto attempt = [&](const auto& load) {
    try {
      ExplicitBuilder builder;
      builder.make_job(record_model(load(), builder, {}, [](const Tensor&) {}).fetches);
    } catch (const Error& error) {
      CHECK(!std::string_view(error.what()).starts_with(__FILE__) &&
            std::strlen(error.what()) < 999);
      ++refused;
    }
  };
  for (const std::string& path : kModels) {
    std::string file = contents(path);
    const SavedModel good = read_from(file);
    file[file.find("minigrad.crc32")] = 'M';  // or it would refuse nearly all
    uint64_t length;
    std::memcpy(&length, file.data(), 8);
    for (int round = 0; round < rounds; ++round) {
      std::string bytes = file;
      mutate(bytes, 8, 8 + length, random);
      const uint64_t claimed = round % 16 ? length + bytes.size() - file.size() : random();
      std::memcpy(bytes.data(), &claimed, 8);
      attempt([&] { return read_from(bytes); });
      SavedModel changed = good;
      mutate(changed.graph, 0, changed.graph.size(), random);
      attempt([&] { return changed; });
    }
  }
  CHECK(refused > 2 * rounds && refused < 4 * rounds);
}

}  // namespace
}  // namespace mg
