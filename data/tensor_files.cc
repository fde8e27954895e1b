// Chooses the format of an array's file: by its content when reading, and by its name when writing.
#include <backflow/io.h>
#include <sys/stat.h>

#include "data/formats.h"
#include "data/sheet.h"
#include "runtime/fail.h"
#include "runtime/file_kinds.h"
#include "runtime/text.h"

namespace backflow {
namespace {

template <class Read>
auto read_with(const std::string& path, const Read& read) {
  data::FileStream stream(path);
  return in_file(path, [&] { return read(stream, std::string(stream.peek(data::kSignatureSize))); });
}

std::string_view kind_of_file(data::Stream& stream) {
  const std::string_view start = stream.peek(kBytesToRecognise);
  return data::is_idx(start) ? "an IDX array" : recognise_file(to_utf8(std::string(start)));
}

[[noreturn]] void wrong_format(std::string_view wanted, std::string_view kind) {
  fail("{} is needed, but the file is {}", wanted, kind.empty() ? "neither" : kind);
}

Table read_table(const std::string& path, const std::string& encoding, data::Stream& stream, std::string_view wanted) {
  if (const std::string_view kind = kind_of_file(stream); !kind.empty()) wrong_format(wanted, kind);
  return data::Sheet::read(path, stream.read_rest(), encoding);
}

// Workbooks and PyTorch's files are zip archives too.
data::NamedTensors read_archive(const std::string& path, data::Stream& stream, std::string_view wanted) {
  try {
    return data::read_npz(path);
  } catch (const Error&) {
    const std::string_view kind = kind_of_file(stream);
    if (kind.empty() || kind == kNpzKind || kind == kZipKind) throw;
    wrong_format(wanted, kind);
  }
}

}  // namespace

bool data::holds_named_tensors(const std::string& path) {
  // Looking into a pipe would consume it.
  if (struct stat status{}; ::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  return read_with(path, [](Stream&, std::string_view start) {
    return is_npz(start) || is_safetensors(start) || is_shard_index(start);
  });
}

Tensor load_tensor(const std::string& path) {
  return read_with(path, [&](data::Stream& stream, std::string_view start) {
    if (data::is_npy(start)) {
      const std::optional<Tensor> mapped = data::map_npy(path);
      return mapped ? *mapped : data::read_npy(stream);
    }
    if (data::is_idx(start)) return data::read_idx(stream);
    wrong_format("one array (.npy or IDX)", kind_of_file(stream));
  });
}

std::variant<Tensor, Table> data::load_array_or_table(const std::string& path, const std::string& encoding) {
  return read_with(path, [&](Stream& stream, std::string_view start) -> std::variant<Tensor, Table> {
    if (is_npy(start)) return read_npy(stream);
    if (is_idx(start)) return read_idx(stream);
    return read_table(path, encoding, stream, "a table or one array");
  });
}

Table load_table(const std::string& path) { return load_table(path, {}); }

Table load_table(const std::string& path, const std::string& encoding) {
  return read_with(
      path, [&](data::Stream& stream, std::string_view) { return read_table(path, encoding, stream, "a table"); });
}

void save_tensor(const Tensor& tensor, const std::string& path) {
  if (file_ending(path) != ".npy") fail("{}: the name of an array's file must end in .npy", path);
  write_file(path, data::npy_file(tensor));
}

data::NamedTensors data::load_named(const std::string& path) {
  return read_with(path, [&](Stream& stream, std::string_view start) {
    constexpr std::string_view kWanted = "a file of named arrays (.npz or safetensors)";
    if (is_npz(start)) return read_archive(path, stream, kWanted);
    if (is_shard_index(start)) return read_shards(to_utf8(stream.read_rest()), path);
    if (!is_safetensors(start)) wrong_format(kWanted, kind_of_file(stream));
    return read_named_safetensors(stream);
  });
}

TensorMap load_tensors(const std::string& path) { return data::load_named(path).tensors; }

void save_tensors(const TensorMap& tensors, const std::string& path) { data::save_named({tensors}, path); }

void data::save_named(const NamedTensors& named, const std::string& path) {
  const std::string ending = file_ending(path);
  if (ending != ".npz" && ending != ".safetensors") {
    fail("{}: the name of a file of named arrays must end in .npz or .safetensors", path);
  }
  OutputFile file(path);
  (ending == ".npz" ? write_npz : write_named_safetensors)(named, file);
  file.commit();
}

}  // namespace backflow
