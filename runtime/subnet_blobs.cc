#include "runtime/subnet_blobs.h"

namespace backflow {
namespace {

void collect_blobs(const Operator& construct, SubnetBlobs& blobs) {
  for (const Argument& argument : construct.arguments) {
    if (argument.net() == nullptr) continue;
    for (const Operator& op : argument.net()->operators) {
      if (shares_workspace(op)) {
        if (!op.inputs.empty()) blobs.read.intern(op.inputs[0]);
        collect_blobs(op, blobs);
        continue;
      }
      for (const std::string& name : op.inputs) blobs.read.intern(name);
      for (const std::string& name : op.outputs) blobs.written.intern(name);
    }
  }
}

}  // namespace

SubnetBlobs::SubnetBlobs(const Operator& op) { collect_blobs(op, *this); }

}  // namespace backflow
