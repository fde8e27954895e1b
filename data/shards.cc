// Sharded safetensors: a JSON index whose "weight_map" names the file of each tensor.
#include <map>
#include <nlohmann/json.hpp>

#include "data/formats.h"
#include "runtime/fail.h"
#include "runtime/file_kinds.h"
#include "runtime/text.h"

namespace backflow::data {
namespace {

using ShardOfTensor = std::map<std::string, std::string, std::less<>>;

ShardOfTensor parse_index(const std::string& text) {
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    fail("the index of the shards is damaged: {}", quote(error.what()));
  }
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    fail("the file is JSON, but has no \"weight_map\" as the index of sharded safetensors does");
  }
  ShardOfTensor shards;
  for (const auto& [name, shard] : map->get_ref<const nlohmann::json::object_t&>()) {
    if (!shard.is_string()) fail("the index gives no file's name for {}", quote(name));
    shards[name] = shard.get_ref<const std::string&>();
  }
  return shards;
}

NamedTensors read_shard(const std::string& name, const std::string& path) {
  try {
    FileStream stream(path);
    if (is_safetensors(stream.peek(kSignatureSize))) return read_named_safetensors(stream);
    const std::string_view kind = recognise_file(stream.peek(kBytesToRecognise));
    fail("a safetensors file is needed, but it is {}", kind.empty() ? "something else" : kind);
  } catch (const Error& error) {
    fail(error, "the shard {}: {}", quote(name), error.what());
  }
}

}  // namespace

bool is_shard_index(std::string_view start) {
  const std::string text = to_utf8(std::string(start));
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string::npos && text[first] == '{' && is_text(text);
}

NamedTensors read_shards(const std::string& text, const std::string& path) {
  const ShardOfTensor index = parse_index(text);
  // So that a missing shard shows before gigabytes are read.
  std::map<std::string, std::string> files;
  for (const auto& [name, shard] : index) {
    if (!files.contains(shard)) files[shard] = find_beside(path, shard, "the shard");
  }
  NamedTensors named;
  for (const auto& [shard, file] : files) {
    NamedTensors part = read_shard(shard, file);
    for (const auto& [name, tensor] : part.tensors) {
      const auto listed = index.find(name);
      if (listed != index.end() && listed->second == shard) continue;
      fail("the shard {} holds {}, which the index {}", quote(shard), quote(name),
           listed == index.end() ? "does not list" : "puts in " + quote(listed->second));
    }
    named.tensors.merge(part.tensors);
    named.halves.merge(part.halves);
    if (named.framework.empty()) named.framework = part.framework;
  }
  for (const auto& [name, shard] : index) {
    if (!named.tensors.contains(name))
      fail("the index puts {} in {}, which does not hold it", quote(name), quote(shard));
  }
  return named;
}

}  // namespace backflow::data
