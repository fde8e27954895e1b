// Encodings as JSON: {"version": 1, "blobs": {BLOB: {"list", "columns", "classes", "mean", "deviation"}}}.
#include <backflow/table.h>

#include <nlohmann/json.hpp>

#include "data/stream.h"
#include "runtime/encodings_blob.h"
#include "runtime/fail.h"

namespace backflow {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;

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
    if (encoding.columns.empty()) fail("the saved encoding of {} has no column", quote(blob));
  }
  return encodings;
}

}  // namespace

void store_encodings(const Encodings& encodings, TensorMap& weights) {
  if (encodings.empty() && !weights.contains(kEncodingsBlob)) return;
  Json json;
  json["version"] = kVersion;
  json["blobs"] = Json::object();
  for (const auto& [blob, encoding] : encodings) {
    Json& entry = json["blobs"][blob];
    entry["list"] = encoding.list;
    entry["columns"] = encoding.columns;
    entry["classes"] = encoding.classes;
    entry["mean"] = encoding.mean;
    entry["deviation"] = encoding.deviation;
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
