// Encodings as JSON: {"version": 1, "blobs": {BLOB: {"list", "columns", "classes", "mean", "deviation"}}}.
// Version 2 adds "categories", "fill" and "type", each only where it is used.
#include <backflow/table.h>

#include <nlohmann/json.hpp>

#include "data/stream.h"
#include "runtime/fail.h"
#include "runtime/reserved.h"

namespace backflow {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 2;

DType type_called(const std::string& name) {
  for (auto code = 0; code <= static_cast<int>(DType::kBool); ++code) {
    if (to_string(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  fail("the saved encodings have the unknown type {}", quote(name));
}

Encodings from_json(const Json& json) {
  if (const int64_t version = json.at("version"); version > kVersion) {
    fail("the saved class names and statistics have format version {}, and this Backflow reads up to {}. Update it.",
         version, kVersion);
  }
  Encodings encodings;
  for (const auto& [blob, entry] : json.at("blobs").get_ref<const Json::object_t&>()) {
    Encoding& encoding = encodings[blob];
    entry.at("list").get_to(encoding.list);
    entry.at("columns").get_to(encoding.columns);
    entry.at("classes").get_to(encoding.classes);
    entry.at("mean").get_to(encoding.mean);
    entry.at("deviation").get_to(encoding.deviation);
    if (entry.contains("categories")) entry.at("categories").get_to(encoding.categories);
    if (entry.contains("fill")) entry.at("fill").get_to(encoding.fill);
    if (entry.contains("type")) encoding.dtype = type_called(entry.at("type"));
    if (encoding.columns.empty()) fail("the saved encoding of {} has no column", quote(blob));
  }
  return encodings;
}

}  // namespace

void store_encodings(const Encodings& encodings, TensorMap& weights) {
  if (encodings.empty() && !weights.contains(kEncodingsBlob)) return;
  Json json;
  json["version"] = 1;  // Unless it needs more, so that older releases read it.
  json["blobs"] = Json::object();
  for (const auto& [blob, encoding] : encodings) {
    Json& entry = json["blobs"][blob];
    entry["list"] = encoding.list;
    entry["columns"] = encoding.columns;
    entry["classes"] = encoding.classes;
    entry["mean"] = encoding.mean;
    entry["deviation"] = encoding.deviation;
    const size_t in_first_version = entry.size();
    if (!encoding.categories.empty()) entry["categories"] = encoding.categories;
    if (!encoding.fill.empty()) entry["fill"] = encoding.fill;
    if (encoding.dtype != DType::kFloat32) entry["type"] = to_string(encoding.dtype);
    if (entry.size() > in_first_version) json["version"] = 2;
  }
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  weights[std::string(kEncodingsBlob)] =
      Tensor::from({std::ssize(text)}, std::vector<uint8_t>(text.begin(), text.end()));
}

Encodings stored_encodings(const TensorMap& weights) {
  const auto found = weights.find(kEncodingsBlob);
  if (found == weights.end()) return {};
  try {
    return from_json(Json::parse(data::bytes_of(found->second)));
  } catch (const Json::exception& error) {
    fail("the saved class names and statistics are damaged: {}", quote(error.what()));
  }
}

}  // namespace backflow
