// A saved model's part of our safetensors files, which docs/files.md specifies.

#include <array>
#include <cstring>

#include "core/context.h"
#include "model/saved.h"
#include "ops/ops.h"

namespace mg {
namespace {

using ReadBytes = std::function<void(std::span<std::byte>)>;

constexpr int64_t kMaxHeader = 100'000'000, kMaxStoredRank = 64;
constexpr std::pair<std::string_view, DType> kCodes[] = {
    {"BOOL", DType::Bool},   {"U8", DType::UInt8},      {"I8", DType::Int8},
    {"I16", DType::Int16},   {"I32", DType::Int32},     {"I64", DType::Int64},
    {"F16", DType::Float16}, {"BF16", DType::BFloat16}, {"F32", DType::Float32},
    {"F64", DType::Float64}};

template <class... Parts>
[[noreturn]] void refuse_file(const Parts&... parts) {
  fail<ErrorKind::Value>(parts...);
}

// zlib's, which the core does without. Table i takes a byte through i more bytes of zeros.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t crc) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 16> made;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t rest = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1) * 0xEDB88320;
        table[byte] = rest;
      }
    }
    return made;
  }();
  crc = ~crc;
  for (; bytes.size() >= 16; bytes = bytes.subspan(16)) {
    const uint32_t before = std::exchange(crc, 0);
#pragma GCC unroll 16
    for (int i = 15; i >= 0; --i)
      crc ^= tables[15 - i][uint8_t(bytes[i]) ^ (i < 4 ? uint8_t(before >> 8 * i) : 0)];
  }
  for (std::byte byte : bytes) crc = crc >> 8 ^ tables[0][uint8_t(crc) ^ uint8_t(byte)];
  return ~crc;
}

struct Entry {
  std::string name, code;
  DType dtype;
  Dims shape;
  int64_t begin, end;
  Tensor tensor = {};

  std::span<std::byte> bytes() const { return {tensor->data(), size_t(end - begin)}; }
};

Json read_header(const ReadBytes& read, int64_t& size) {
  std::string text(std::min<int64_t>(size, 9), '\0');
  read(std::as_writable_bytes(std::span(text)));
  if (text == "version h")
    refuse_file("it is only a pointer of Git LFS; fetch the file with `git lfs pull`");
  if (text.starts_with("PK\3\4")) refuse_file("it is a zip archive; minigrad.load reads this file");
  uint64_t length = 0;
  std::memcpy(&length, text.data(), std::min<size_t>(text.size(), 8));
  if (size < 9 || length == 0 || (text[8] != '{' && length >> 32))
    refuse_file("it is not a safetensors file: it starts with ", shown(text));
  if (length > std::min(size - 8, kMaxHeader))
    refuse_file("it is truncated or corrupt: its header claims ", length, " bytes");
  text.erase(0, 8).resize(length);
  read(std::as_writable_bytes(std::span(text).subspan(1)));
  size -= 8 + length;
  return Json::parse(text);
}

// In the order of the file, which they cover exactly.
std::vector<Entry> entries_in(const Json& header, int64_t size) {
  std::vector<Entry> entries;
  const Json::List& table = header.as<Json::Object>().entries;
  for (size_t i = 0; i < table.size(); i += 2) {
    if (table[i].is("__metadata__")) continue;
    const Json &name = table[i], &item = table[i + 1];
    const auto is_its = [&](const auto& known) { return item["dtype"].is(known.first); };
    const auto code = std::ranges::find_if(kCodes, is_its);
    if (code == std::end(kCodes))
      refuse_file(name, " has the dtype ", item["dtype"], ", which is not supported");
    Dims shape;
    for (const Json& n : item["shape"].as<Json::List>()) {
      if (n.as<int64_t>() < 0 || shape.size() == kMaxStoredRank)
        refuse_file(name, " has a corrupt shape");
      shape.push_back(n.as<int64_t>());
    }
    const auto offsets = item["data_offsets"].items(2);
    entries.push_back({name.as<std::string>(), std::string(code->first), code->second, shape,
                       offsets[0].as<int64_t>(), offsets[1].as<int64_t>()});
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  Dim end = 0;
  for (const Entry& entry : entries) {
    const Dim next = end + Dim(byte_size(entry.shape, entry.dtype));
    if (entry.begin != std::exchange(end, next).value() || entry.end != next.value())
      refuse_file("it is corrupt: the offsets of ", shown(entry.name), " do not fit the shapes");
  }
  if (end != size)
    refuse_file("it is truncated or corrupt: it has ", size, " bytes of data, not ", end);
  return entries;
}

void check_sum(std::vector<Entry> entries, std::string_view structure, const Json& expected) {
  std::ranges::sort(entries, {}, [](const Entry& e) {
    return std::pair(-item_size(e.dtype), std::string_view(e.name));
  });
  uint32_t crc = crc32(std::as_bytes(std::span(structure)), 0);
  for (const Entry& entry : entries) {
    std::string title = concat(entry.name, ",", entry.code);
    for (Dim n : entry.shape) title += concat(",", n);
    crc = crc32(entry.bytes(), crc32(std::as_bytes(std::span(title)), crc));
  }
  std::string digits;
  for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[crc >> shift & 15];
  if (!expected.is(digits))
    refuse_file("it fails its checksum: it is corrupt, or another tool has changed it");
}

// The keys and the values of a node that stands for a dict, in turn.
std::span<const Json> pairs_of(const Json& node) {
  const auto* const list = node.is<Json::List>() ? &node.as<Json::List>() : nullptr;
  if (!list || list->size() % 2 == 0 || !((*list)[0].is("dict") || (*list)[0].is("ordered_dict")))
    refuse_file("it holds no model; minigrad.load reads this file");
  return std::span(*list).subspan(1);
}

}  // namespace

SavedModel read_model(const ReadBytes& read, int64_t size) {
  const Json header = read_header(read, size), *metadata = nullptr;
  const Json::List& table = header.as<Json::Object>().entries;
  for (size_t i = 0; i < table.size(); i += 2) {
    if (table[i].is("__metadata__")) metadata = &table[i + 1];
  }
  const auto note = [&](std::string_view key) {
    return metadata && metadata->is<Json::Object>() ? metadata->find(key) : nullptr;
  };
  if (const Json* version = note("minigrad.version"); version && !version->is("1"))
    refuse_file("it has format version ", *version, ", which needs a newer minigrad");
  if (!note("minigrad.structure")) refuse_file("it holds no model; minigrad.load reads this file");
  const std::string& text = note("minigrad.structure")->as<std::string>();
  const Json structure = Json::parse(text);
  Json content(Json::Object{});
  std::ranges::copy(pairs_of(structure["value"]),
                    std::back_inserter(content.as<Json::Object>().entries));
  if (const Json* format = content.find("format");
      !format || !format->is("minigrad.static.inference_model")) {
    const bool is_state = format && format->is("minigrad.static.state");
    refuse_file("it holds no model; ", is_state ? "static" : "minigrad", ".load reads this file");
  }
  const Json& version = content["version"];
  if (!version.is<int64_t>() || version.as<int64_t>() < 1 ||
      version.as<int64_t>() > SavedModel::kVersion)
    refuse_file("format version ", version, " needs a newer minigrad");

  const Scoped plain(context(), {.grad_enabled = false});
  std::vector<Entry> entries = entries_in(header, size);
  std::map<std::string, Tensor> by_name;
  for (Entry& entry : entries) {
    by_name[entry.name] = entry.tensor = allocate_tensor(entry.shape, entry.dtype);
    read(entry.bytes());
    const auto is_no_bool = [](std::byte byte) { return byte > std::byte{1}; };
    if (entry.dtype == DType::Bool && std::ranges::any_of(entry.bytes(), is_no_bool))
      refuse_file("its data is truncated or corrupt");
  }
  if (const Json* expected = note("minigrad.crc32")) check_sum(entries, text, *expected);

  const auto entry = [&](const Json& name) {
    const auto found = by_name.find(name.as<std::string>());
    if (found == by_name.end()) refuse_file("it is corrupt: it lacks ", name);
    return found->second;
  };
  const Tensor graph = entry(content["graph"].items(2)[1]);
  SavedModel model = {version.as<int64_t>(),
                      std::string(graph->data_as<char>(), byte_size(graph->shape, graph->dtype)),
                      {}};
  for (auto rest = pairs_of(content["tensors"]); !rest.empty(); rest = rest.subspan(2)) {
    const auto node = rest[1].items(5);
    Ints order;
    for (const Json& d : node[4].as<Json::List>()) order.push_back(d.as<int64_t>());
    const Tensor x = model.tensors[rest[0].as<int64_t>()] = alias(permute(entry(node[1]), order));
    requires_grad_(x, node[3].as<bool>());
  }
  return model;
}

}  // namespace mg
