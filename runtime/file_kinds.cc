#include "runtime/file_kinds.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/text.h"

namespace backflow {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kPlanDefKind = "a Caffe2 PlanDef (save each of its nets as a NetDef)";
constexpr std::string_view kCaffeKind = "a model of Caffe, not of Caffe2 (convert it to ONNX)";
constexpr std::string_view kGraphDefKind = "a TensorFlow GraphDef (convert it to ONNX)";
constexpr std::string_view kPyTorchKind =
    "a PyTorch file (write the model with torch.onnx.export, weights as safetensors, or a tensor as .npy)";
constexpr std::string_view kExcelKind = "an Excel workbook, such as .xlsx or .xls (save the sheet as CSV)";
constexpr std::string_view kArrowKind = "an Arrow or Feather table (save it as CSV)";
constexpr std::string_view kOnnxTextKind = "an ONNX model as text (save it in the binary format)";
constexpr std::string_view kRKind = "R's saved data (write it with write.csv)";

struct Signature {
  std::string_view bytes;
  std::string_view kind;
  size_t offset = 0;
};

constexpr Signature kTextSignatures[] = {
    {"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the real file)"},
    {"%PDF-", "a PDF document"},
    {"<!DOCTYPE", "a web page"},
    {"<!doctype", "a web page"},
    {"<html", "a web page"},
    {"<table", "a web page"},
    {"<\n   ir_version", kOnnxTextKind},
    {"<?xml", "an XML document"},
    {"<stata_dta>", "a Stata table (save it as CSV)"},
    {"$FL2@(#)", "an SPSS table (save it as CSV)"},
    {"MATLAB 5.0 MAT", "a MATLAB file (save its arrays as .npz)"},
    {"MATLAB 7.3 MAT", "a MATLAB file (save its arrays as .npz)"},
    {"\x89PNG", "a PNG image"},
    {"\xff\xd8\xff", "a JPEG image"},
    {"\x89HDF", "an HDF5 file, as Keras and h5py write (convert a model to ONNX, or save arrays as .npz)"},
    {"\x93NUMPY", "a NumPy array"},
};

// These count only in a file that is no text, since a table's first column may be called PAR1.
constexpr Signature kBinarySignatures[] = {
    {"PAR1", "a Parquet table (save it as CSV)"},
    {"ARROW1", kArrowKind},
    {"FEA1", kArrowKind},
    {"\xff\xff\xff\xff", kArrowKind},
    {"ORC", "an ORC table (save it as CSV)"},
    {"Obj\x01", "an Avro table (save it as CSV)"},
    {"\xd0\xcf\x11\xe0", kExcelKind},
    {"SQLite format 3", "an SQLite database (save a table as CSV)"},
    {"DUCK\x40\0"sv, "a DuckDB database (save a table as CSV)", 8},
    {"RDX2\n", kRKind},
    {"RDX3\n", kRKind},
    {"X\n\0\0\0"sv, kRKind},
    {"CDF\x01", "a NetCDF file (save its arrays as .npz)"},
    {"CDF\x02", "a NetCDF file (save its arrays as .npz)"},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", kPyTorchKind},
    {"\0\0\0\0{"sv, "a safetensors file of weights", 4},
    {"GGUF", "a GGUF model"},
    {"\0\0TFL3"sv, "a TensorFlow Lite model (convert it to ONNX)", 2},
    {"\0\0ORTM"sv, "a model in ONNX Runtime's own .ort format (use the ONNX file that it was made from)", 2},
    {"\0\0ET1"sv, "an ExecuTorch program (write the model with torch.onnx.export)", 2},
    {"GIF8", "a GIF image"},
    {"II*\0"sv, "a TIFF image"},
    {"MM\0*"sv, "a TIFF image"},
    {"RIFF", "a sound, a picture or a film"},
    {"\x1f\x8b", "compressed with gzip"},
    {"BZh", "compressed with bzip2 (unpack it)"},
    {"\3757zXZ", "compressed with xz (unpack it)"},
    {"\x28\xb5\x2f\xfd", "compressed with Zstandard (unpack it)"},
    {"\x04\x22\x4d\x18", "compressed with LZ4 (unpack it)"},
    {"7z\xbc\xaf", "a 7-Zip archive (unpack it)"},
    {"Rar!", "a RAR archive (unpack it)"},
    {"ustar\00000"sv, "a tar archive (unpack it)", 257},
    {"ustar  \0"sv, "a tar archive (unpack it)", 257},
};

std::string_view kind_by_signature(std::span<const Signature> signatures, std::string_view start) {
  for (const auto& [bytes, kind, offset] : signatures) {
    if (start.substr(std::min(offset, start.size())).starts_with(bytes)) return kind;
  }
  return {};
}

// Many formats are zip archives, in which the names of the entries stand as they are.
std::string_view kind_of_archive(std::string_view start) {
  constexpr Signature kEntries[] = {
      {"/data.pkl", kPyTorchKind},
      {"/data/0FB", kPyTorchKind},  // PyTorch pads each name with a field called FB.
      {"/data/weights/", kPyTorchKind},
      {"xl/work", kExcelKind},
      {"opendocument.spreadsheet", "an OpenDocument spreadsheet (save the sheet as CSV)"},
      {"Index/Document.iwa", "a Numbers spreadsheet (export the sheet as CSV)"},
      {"word/document.xml", "a Word document"},
      {"keras_version", "a Keras model (export it to ONNX)"},
      {".npy", kNpzKind},
  };
  for (const Signature& entry : kEntries) {
    if (start.find(entry.bytes) != std::string_view::npos) return entry.kind;
  }
  return kZipKind;
}

// The first fields of a protobuf message, which may be cut short. Protobuf has no signature, but the numbers of the
// fields, and which of them are integers, tell the schemas apart.
class WireFields {
 public:
  explicit WireFields(std::string_view bytes) {
    constexpr size_t kMostFields = 64;
    while (!bytes.empty() && fields_.size() < kMostFields) {
      const uint64_t tag = take_varint(bytes);
      const bool is_integer = tag % 8 == 0;
      if (tag < 8 || (!is_integer && tag % 8 != 2)) break;
      const uint64_t length = take_varint(bytes);
      fields_.push_back({tag / 8, is_integer, bytes.substr(0, is_integer ? 0 : length)});
      bytes.remove_prefix(fields_.back().bytes.size());
    }
  }

  bool has_integer(uint64_t number) const { return find(number, true) != nullptr; }
  bool has_bytes(uint64_t number) const { return find(number, false) != nullptr; }
  WireFields message(uint64_t number) const { return WireFields(has_bytes(number) ? find(number, false)->bytes : ""); }
  /// Whether the field holds a name, as against a message, whose tags and lengths are mostly control characters.
  bool has_name(uint64_t number) const { return has_bytes(number) && is_text(find(number, false)->bytes); }

 private:
  struct Field {
    uint64_t number;
    bool is_integer;
    std::string_view bytes;
  };

  static uint64_t take_varint(std::string_view& bytes) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(bytes[0]);
      bytes.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  const Field* find(uint64_t number, bool is_integer) const {
    const auto found = std::ranges::find_if(
        fields_, [&](const Field& field) { return field.number == number && field.is_integer == is_integer; });
    return found == fields_.end() ? nullptr : &*found;
  }

  std::vector<Field> fields_;
};

std::string_view kind_of_protobuf(std::string_view start) {
  const WireFields top(start);
  const WireFields second = top.message(2);
  if (top.has_integer(1)) {
    // It starts with a version, or with a tensor's dimensions.
    if (top.has_integer(2)) return top.has_bytes(9) || top.has_bytes(4) ? "a TensorProto (save it as .npy)" : "";
    if (top.has_bytes(7)) return kOnnxKind;
    if (top.has_name(2)) return {};
    if (second.message(1).has_bytes(2) || second.message(1).has_name(4))
      return "a TensorFlow SavedModel (convert it to ONNX)";
    return second.message(1).has_bytes(3) ? "a Core ML model (convert it to ONNX)" : "";
  }
  if (second.has_name(4) && !second.has_integer(5)) return kNetDefKind;
  if (second.message(2).has_name(4)) return kPlanDefKind;
  if (top.message(100).has_name(2) || (second.has_name(4) && second.has_integer(5))) return kCaffeKind;
  return !top.has_name(1) && top.message(1).has_name(1) && top.message(1).has_name(2) ? kGraphDefKind : "";
}

// An object with a key, perhaps in a list.
bool is_json(std::string_view start) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t brace = start.find_first_not_of(" \t\r\n[");
  if (brace == std::string_view::npos || start[brace] != '{') return false;
  const size_t key = start.find_first_not_of(kSpaces, brace + 1);
  return key != std::string_view::npos && start[key] == '"';
}

}  // namespace

std::string_view recognise_file(std::string_view start) {
  start = start.substr(0, kBytesToRecognise);
  if (start.empty()) return "empty";
  if (const std::string_view kind = kind_by_signature(kTextSignatures, start); !kind.empty()) return kind;
  if (is_text(start.substr(0, 512))) return is_json(start) ? "JSON" : "";
  if (start.starts_with("PK\x03\x04")) return kind_of_archive(start);
  if (const std::string_view kind = kind_by_signature(kBinarySignatures, start); !kind.empty()) return kind;
  if (start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    return "a Python pickle, which is never loaded (save a model as ONNX, an array as .npy, or a table as CSV)";
  }
  return kind_of_protobuf(start);
}

std::string_view recognise_text_field(std::string_view field) {
  if (field == "network" || field == "execution_step") return kPlanDefKind;
  if (field == "layer" || field == "layers" || field == "input_dim") return kCaffeKind;
  if (field == "ir_version") return kOnnxTextKind;
  return field == "node" ? kGraphDefKind : "";
}

}  // namespace backflow
