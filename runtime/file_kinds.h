// Telling a user what was given in place of a model, weights, an array or a table.
#pragma once

#include <string_view>

namespace backflow {

/// How many of a file's first bytes recognise_file() looks at.
inline constexpr size_t kBytesToRecognise = size_t{1} << 16;

// The kinds that some reader takes, and that it must tell from the others.
inline constexpr std::string_view kOnnxKind = "an ONNX model";
inline constexpr std::string_view kNetDefKind = "a Caffe2 NetDef";
inline constexpr std::string_view kNpzKind = "a zip archive of NumPy arrays (.npz)";
inline constexpr std::string_view kZipKind = "a zip archive (unpack it)";

/// What a file that starts with these bytes is, such as "a PNG image", perhaps with what to do about it. Nothing for
/// plain text, and for bytes of no known kind.
std::string_view recognise_file(std::string_view start);

/// What a protobuf in text is, from a field at its top that a NetDef lacks. Nothing for one of no known kind.
std::string_view recognise_text_field(std::string_view field);

}  // namespace backflow
