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

bool is_idx(std::string_view start);
Tensor read_idx(Stream& stream);

bool is_npy(std::string_view start);
Tensor read_npy(Stream& stream);
/// The array on the file's own pages, which the system reads as they are needed. Nothing for a small file, which is
/// better read at once, or if its elements are not laid out as a tensor's are.
std::optional<Tensor> map_npy(const std::string& path);
/// What precedes the tensor's bytes in a .npy file.
std::string npy_header(const Tensor& tensor);

bool is_npz(std::string_view start);
TensorMap read_npz(const std::string& path);
void write_npz(const TensorMap& tensors, OutputFile& file);

bool is_safetensors(std::string_view start);
/// The texts that a safetensors file holds beside its tensors.
using Metadata = std::map<std::string, std::string, std::less<>>;
/// Fills in `metadata` first, so that it is there even if the tensors cannot be read.
TensorMap read_safetensors(Stream& stream, Metadata* metadata = nullptr);
void write_safetensors_with(const Metadata& metadata, const TensorMap& tensors, OutputFile& file);
void write_safetensors(const TensorMap& tensors, OutputFile& file);

/// True for a file that load_tensors() would take.
bool holds_named_tensors(const std::string& path);

}  // namespace backflow::data
