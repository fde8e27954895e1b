// safetensors: the length of a JSON header, the header, and the tensors' bytes with no gap between them.
#include <nlohmann/json.hpp>

#include "data/formats.h"
#include "runtime/fail.h"
#include "runtime/half.h"
#include "runtime/text.h"

namespace backflow::data {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthSize = 8;
constexpr std::string_view kMetadataKey = "__metadata__";
constexpr const char* kFrameworkKey = "format";
// In the order of DType.
constexpr std::array<std::string_view, 11> kTypeCodes{"F32", "F64", "I8",  "I16", "I32", "I64",
                                                      "U8",  "U16", "U32", "U64", "BOOL"};
// In the order of Half.
constexpr std::array<std::string_view, 2> kHalfCodes{"F16", "BF16"};

size_t width_of(DType dtype, std::optional<Half> half) { return half ? 2 : size_of(dtype); }

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  std::pair<int64_t, int64_t> offsets;
  std::optional<Half> half;
};

int64_t whole_number(const Json& value) {
  if (!value.is_number_unsigned()) fail("the header is damaged: a size or an offset is not a whole number");
  return value.get<int64_t>();
}

Entry parse_entry(const std::string& name, const Json& json) {
  const auto& code = json.at("dtype").get_ref<const std::string&>();
  std::optional<Half> half;
  if (std::ranges::count(kHalfCodes, code) > 0) half = code == kHalfCodes[0] ? Half::kFloat16 : Half::kBfloat16;
  const auto found = std::ranges::find(kTypeCodes, half ? "F32" : code);
  if (found == kTypeCodes.end()) {
    fail("{}: the element type {} is not supported; convert it to F32", quote(name), quote(code));
  }
  const Json& offsets = json.at("data_offsets");
  Entry entry{.name = name,
              .dtype = static_cast<DType>(found - kTypeCodes.begin()),
              .offsets = {whole_number(offsets.at(0)), whole_number(offsets.at(1))},
              .half = half};
  for (const Json& dim : json.at("shape").get_ref<const Json::array_t&>()) entry.shape.push_back(whole_number(dim));
  return entry;
}

// In the order of their bytes.
std::vector<Entry> parse_header(const std::string& text, Metadata* metadata) {
  std::vector<Entry> entries;
  try {
    const Json header = Json::parse(text);
    if (metadata != nullptr && header.contains(kMetadataKey) && header.at(kMetadataKey).is_object()) {
      for (const auto& [key, value] : header.at(kMetadataKey).get_ref<const Json::object_t&>()) {
        if (value.is_string()) (*metadata)[key] = value.get_ref<const std::string&>();
      }
    }
    for (const auto& [name, json] : header.get_ref<const Json::object_t&>()) {
      if (name != kMetadataKey) entries.push_back(parse_entry(name, json));
    }
  } catch (const Json::exception& error) {
    fail("the header is damaged: {}", quote(error.what()));
  }
  std::ranges::sort(entries, {}, &Entry::offsets);
  return entries;
}

}  // namespace

bool is_safetensors(std::string_view start) {
  // The upper half of the length is zero, which no text and no NetDef has there.
  return start.size() > kLengthSize && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

TensorMap read_safetensors(Stream& stream, Metadata* metadata, Halves* halves) {
  constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
  const uint64_t length = stream.read_integer(kLengthSize, std::endian::little);
  if (length > kLongestHeader) fail("the header is damaged: it claims {} bytes", length);
  TensorMap tensors;
  int64_t position = 0;
  for (const Entry& entry : parse_header(stream.read(length), metadata)) {
    const int64_t end = position + entry.shape.size() * static_cast<int64_t>(width_of(entry.dtype, entry.half));
    if (entry.offsets != std::pair(position, end)) {
      fail("the header is damaged: {} is {}{} and belongs at bytes {} to {}, not {} to {}", quote(entry.name),
           entry.half ? to_string(*entry.half) : to_string(entry.dtype), to_string(entry.shape), position, end,
           entry.offsets.first, entry.offsets.second);
    }
    tensors[entry.name] = stream.read_tensor(entry.dtype, entry.shape, std::endian::little, entry.half);
    if (halves != nullptr && entry.half) (*halves)[entry.name] = *entry.half;
    position = end;
  }
  stream.expect_end();
  return tensors;
}

void write_safetensors_with(const Metadata& metadata, const TensorMap& tensors, OutputFile& file,
                            const Halves& halves) {
  const auto half_for = [&](const auto& named) { return half_of(halves, named.first, named.second.dtype()); };
  // Wide elements go first, so that every tensor is aligned for a reader that maps the file.
  std::vector<const TensorMap::value_type*> order;
  for (const size_t width : {8, 4, 2, 1}) {
    for (const auto& named : tensors) {
      if (width_of(named.second.dtype(), half_for(named)) == width) order.push_back(&named);
    }
  }

  Json header = Json::object();
  for (const auto& [key, value] : metadata) header[kMetadataKey][key] = value;
  size_t position = 0;
  for (const auto* named : order) {
    const auto& [name, tensor] = *named;
    if (name == kMetadataKey || !is_utf8(name)) fail("a safetensors file cannot hold the name {}", quote(name));
    Json& entry = header[name];
    const std::optional<Half> half = half_for(*named);
    const size_t size = tensor.size() * width_of(tensor.dtype(), half);
    entry["dtype"] = half ? kHalfCodes[static_cast<size_t>(*half)] : kTypeCodes[static_cast<size_t>(tensor.dtype())];
    entry["shape"] = Json::array_t(tensor.shape().begin(), tensor.shape().end());
    entry["data_offsets"] = Json::array_t{position, position + size};
    position += size;
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append(-text.size() % kLengthSize, ' ');
  file.write(bytes_of(Tensor::scalar<uint64_t>(text.size())));
  file.write(text);
  for (const auto* named : order) file.write(stored_bytes(named->second, half_for(*named)));
}

NamedTensors read_named_safetensors(Stream& stream) {
  NamedTensors named;
  Metadata metadata;
  named.tensors = read_safetensors(stream, &metadata, &named.halves);
  named.framework = metadata[kFrameworkKey];
  return named;
}

void write_named_safetensors(const NamedTensors& named, OutputFile& file) {
  Metadata metadata;
  if (!named.framework.empty()) metadata[kFrameworkKey] = named.framework;
  write_safetensors_with(metadata, named.tensors, file, named.halves);
}

}  // namespace backflow::data
