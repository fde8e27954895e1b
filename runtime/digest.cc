#include "runtime/digest.h"

#include <zlib.h>

namespace backflow {

void Digest::add_bytes(const void* bytes, size_t size) {
  if (size > 0) crc_ = static_cast<uint32_t>(crc32_z(crc_, static_cast<const Bytef*>(bytes), size));
}

void Digest::add(const Net& net) {
  add(std::ssize(net.operators));
  for (const Operator& op : net.operators) {
    add(op.domain);
    add(op.type);
    add(op.inputs);
    add(op.outputs);
    for (const Argument& argument : op.arguments) {
      add(argument.name);
      std::visit([this](const auto& value) { add(value); }, argument.value);
    }
  }
}

}  // namespace backflow
