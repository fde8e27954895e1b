// Caffe2's operators that manage blobs and compute nothing.
#include "ops/caffe2/tables.h"
#include "ops/primitives.h"
#include "runtime/fail.h"

namespace backflow::caffe2 {
namespace {

void free_blobs(Lowering& op) {
  if (op.op.inputs != op.op.outputs) fail("its outputs must be its inputs");
  for (size_t i = 0; i < op.input_count(); ++i) op.set(emit(kAlias, {op.input(i)}), i);
}

constexpr OperatorType between_devices(std::string_view name) {
  return {.name = name, .doc = "Passes a blob on: there is only the CPU.", .primitive = &kIdentity};
}

}  // namespace

OperatorTable blob_operators() {
  static constexpr OperatorType kTable[]{
      {.name = "Copy", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {.name = "Alias", .doc = "Passes a blob on.", .primitive = &kIdentity},
      {.name = "AliasWithName", .doc = "Passes a blob on.", .arguments = "name is_backward", .primitive = &kIdentity},
      {.name = "EnsureDense", .doc = "Passes a blob on: every gradient is dense.", .primitive = &kIdentity},
      between_devices("CopyCPUToGPU"),
      between_devices("CopyGPUToCPU"),
      between_devices("CopyCPUToIDEEP"),
      between_devices("CopyIDEEPToCPU"),
      between_devices("CopyFromCPUInput"),
      between_devices("EnsureCPUOutput"),
      {.name = "Free",
       .doc = "Leaves its blobs as they are. A compiled net frees each after its last use anyway.",
       .inputs = {1, kMany},
       .outputs = {1, kMany},
       .lower = free_blobs},
      {.name = "Print",
       .doc = "Shows a tensor on standard error, in the reference interpreter. A compiled net skips it.",
       .outputs = 0,
       .arguments = "to_file limit every_n",
       .lower = [](Lowering&) {}},
  };
  return kTable;
}

}  // namespace backflow::caffe2
