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

/// The source's elements. A table goes by the blob's entry in `encodings`, which is fitted first if there is none.
Tensor read_source(const Source& source, Encodings& encodings, bool standardize = false);

}  // namespace backflow::cli
