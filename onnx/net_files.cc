// Chooses the format of a model file: by its content when reading, and by its name when writing.
#include <backflow/io.h>

#include "onnx/import/import.h"
#include "proto/netdef.h"
#include "runtime/fail.h"
#include "runtime/file.h"
#include "runtime/file_kinds.h"
#include "runtime/text.h"

namespace backflow {
namespace {

// A binary NetDef starts with an operator, whose tag is a control character, or with its name, whose tag is a line
// feed. Text with a stray control character further on still counts, so that the error has a line.
bool is_text_netdef(std::string_view bytes) { return is_text(bytes.starts_with('\n') ? bytes : bytes.substr(0, 16)); }

// `path` is empty for bytes that come from no file.
Net read_net(const ByteSource& content, const std::string& path) {
  std::string bytes = content.part(0, kBytesToRecognise).text();
  // Only text is read whole.
  if (is_text_netdef(bytes) || to_utf8(bytes) != bytes) bytes = to_utf8(content.text());
  if (const std::string_view kind = recognise_file(bytes); !kind.empty() && kind != kOnnxKind && kind != kNetDefKind) {
    fail("{}a model is needed, but the file is {}", path.empty() ? "" : path + ": ", kind);
  }
  if (is_text_netdef(bytes)) return proto::read_text_netdef(with_line_feeds(std::move(bytes)), path);
  if (onnx::is_model(bytes)) return onnx::read_model(content, path);
  return proto::read_binary_netdef(content, path);
}

}  // namespace

Net load_net(const std::string& path) { return read_net(ByteSource::of_file(path), path); }

Net load_net_from_memory(std::string_view bytes) { return read_net(ByteSource::of_view(bytes), {}); }

void save_net(const Net& net, const std::string& path) {
  const std::string ending = file_ending(path);
  if (ending != ".pbtxt" && ending != ".pb") fail("{}: the name of a net's file must end in .pbtxt or .pb", path);
  write_file(path,
             ending == ".pb" ? proto::write_binary_netdef(net) : ByteSource::of_text(proto::write_text_netdef(net)));
}

Net parse_net(std::string_view text) {
  return proto::read_text_netdef(with_line_feeds(to_utf8(std::string(text))), {});
}

std::string to_text(const Net& net) { return proto::write_text_netdef(net); }

}  // namespace backflow
