#include "onnx/import/import.h"

#include "onnx/import/provenance.h"
#include "onnx/import/reader.h"
#include "proto/formats.h"
#include "runtime/bounds.h"
#include "runtime/fail.h"

namespace backflow::onnx {

// Field 1 comes first in both. It is a number in an ONNX model, its IR version, and a string in a NetDef.
bool is_model(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x08' && bytes[1] > 0 && bytes[1] < 64;
}

void parse_model(std::string bytes, pb::ModelProto& model) {
  if (!proto::parse_binary(bytes, model)) {
    fail("the ONNX model is cut short or damaged, or its subgraphs are nested more than {} deep",
         limit(Limit::kNesting));
  }
  std::string().swap(bytes);
}

Net read_model(std::string bytes, const std::string& path) {
  try {
    pb::ModelProto model;
    parse_model(std::move(bytes), model);
    Net net = Reader(model, path).read();
    note_provenance(model, net);
    return net;
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace backflow::onnx
