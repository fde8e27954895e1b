// The files that feed a model's blobs.
#pragma once

#include <backflow/loaded_model.h>

#include <span>
#include <variant>

namespace backflow {

/// An array, or a table and the list of its columns.
struct Source {
  const Table* table() const { return std::get_if<Table>(&content); }
  int64_t rows() const;
  Source take(std::span<const int64_t> rows) const;

  std::string blob;
  std::string path;
  std::string list;
  std::variant<Tensor, Table> content;
};

/// Reads each file once, however many feeds name it.
std::vector<Source> open_feeds(const std::vector<LoadedModel::Feed>& feeds, const std::string& text_encoding);

/// For a source that is a table: the encoding that the weights know its blob by, if any, or else a new one.
Encoding encoding_for(const Source& source, const Encodings& known, const EncodingOptions& options);

/// Whether the same options ask for both, whichever release fitted them.
bool is_same_request(const Encoding& a, const Encoding& b);

}  // namespace backflow
