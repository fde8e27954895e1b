// The files that --input, --data and --test name.
#pragma once

#include <backflow/table.h>

#include <variant>

#include "cli/flags.h"
#include "cli/messages.h"

namespace backflow::cli {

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

/// FILE without its COLUMNS.
std::string path_of(const Feed& feed);

/// Reads each file once, however many feeds name it.
std::vector<Source> open_feeds(const std::vector<Feed>& feeds);

/// For a source that is a table: the encoding that the weights know its blob by, if any, or else a new one.
Encoding encoding_for(const Source& source, const Encodings& known, const EncodingOptions& options);

/// Whether the same flags ask for both, whichever release fitted them.
bool is_same_request(const Encoding& a, const Encoding& b);

}  // namespace backflow::cli
