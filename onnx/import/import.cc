#include "onnx/import/import.h"

#include "onnx/import/provenance.h"
#include "onnx/import/reader.h"
#include "runtime/fail.h"

namespace backflow::onnx {

// Field 1 comes first in both. It is a number in an ONNX model, its IR version, and a string in a NetDef.
bool is_model(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x08' && bytes[1] > 0 && bytes[1] < 64;
}

void find_external(google::protobuf::Message& message, std::vector<pb::TensorProto*>& found) {
  if (auto* tensor = dynamic_cast<pb::TensorProto*>(&message)) {
    if (tensor->data_location() == pb::TensorProto::EXTERNAL) found.push_back(tensor);
    return;
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) find_external(*reflection.MutableMessage(&message, field), found);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      find_external(*reflection.MutableRepeatedMessage(&message, field, i), found);
    }
  }
}

Net read_model(const ByteSource& bytes, const std::string& path) {
  return in_file(path, [&] {
    pb::ModelProto model;
    TensorStore store(path);
    store.parse(bytes, model);
    std::vector<pb::TensorProto*> external;
    if (path.empty()) find_external(model, external);
    if (!external.empty()) {
      fail("the tensor {} is in an external file, so the model must be loaded from its own",
           quote(external[0]->name()));
    }
    Reader reader(model, store);
    Net net = reader.read();
    note_provenance(model, store, reader.halves(), net);
    return net;
  });
}

}  // namespace backflow::onnx
