// The formats of arrays. Errors do not name the file: the caller adds that.
#pragma once

#include <backflow/workspace.h>

#include <optional>
#include <string>
#include <string_view>

#include "data/stream.h"
#include "runtime/file.h"

namespace backflow::data {

/// How many of a file's first bytes the `is_` functions want.
inline constexpr size_t kSignatureSize = 32;

/// The content of a file of named arrays.
struct NamedTensors {
  TensorMap tensors;
  Halves halves;
  /// The "format" among a safetensors file's metadata, such as "pt". Some readers refuse a file without it.
  std::string framework;
};

bool is_idx(std::string_view start);
Tensor read_idx(Stream& stream);

bool is_npy(std::string_view start);
/// `half` is set to the format, if the elements have 16 bits in the file.
Tensor read_npy(Stream& stream, std::optional<Half>* half = nullptr);
/// The array on the file's own pages, which the system reads as they are needed. Nothing for a small file, which is
/// better read at once, or if its elements are not laid out as a tensor's are.
std::optional<Tensor> map_npy(const std::string& path);
/// What precedes the tensor's elements in a .npy file.
std::string npy_header(const Tensor& tensor, bool as_float16 = false);
/// The content of a .npy file. NumPy has no bfloat16, so that stays float32.
ByteSource npy_file(const Tensor& tensor, std::optional<Half> half = {});

bool is_npz(std::string_view start);
NamedTensors read_npz(const std::string& path);
void write_npz(const NamedTensors& named, OutputFile& file);

bool is_safetensors(std::string_view start);
/// The texts that a safetensors file holds beside its tensors.
using Metadata = std::map<std::string, std::string, std::less<>>;
/// Fills in `metadata` first, so that it is there even if the tensors cannot be read.
TensorMap read_safetensors(Stream& stream, Metadata* metadata = nullptr, Halves* halves = nullptr);
void write_safetensors_with(const Metadata& metadata, const TensorMap& tensors, OutputFile& file,
                            const Halves& halves = {});

/// Of the metadata only the format is kept, since the rest may describe values that training changes.
NamedTensors read_named_safetensors(Stream& stream);
void write_named_safetensors(const NamedTensors& named, OutputFile& file);

/// Whether JSON that starts so may be the index of sharded safetensors.
bool is_shard_index(std::string_view start);
/// All tensors of the shards that `text`, the content of the file `path`, lists.
NamedTensors read_shards(const std::string& text, const std::string& path);

/// True for a file that load_tensors() would take.
bool holds_named_tensors(const std::string& path);
/// As load_tensors() and save_tensors(). A finite value beyond the range of its 16 bits is written as infinity.
NamedTensors load_named(const std::string& path);
void save_named(const NamedTensors& named, const std::string& path);

}  // namespace backflow::data
