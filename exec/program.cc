#include <backflow/program.h>

#include "controlflow/dataflow.h"
#include "controlflow/faults.h"

namespace backflow {

class Program::Impl {
 public:
  Net net;
  CompileOptions options;
  std::vector<std::string> state;
};

void Program::run(Workspace& workspace) const {
  Workspace scratch(&workspace);
  backflow::run(impl_->net, scratch);
  for (const std::string& name : impl_->options.fetch) scratch.tensor(name);
  for (const auto* names : {&impl_->options.fetch, &impl_->state}) {
    for (const std::string& name : *names) {
      if (const Blob* blob = scratch.find(name)) workspace.set(name, *blob);
    }
  }
}

Program compile(Net net, const CompileOptions& options) {
  validate(net);
  std::vector<std::string> state = options.keep_state ? state_blobs(net) : std::vector<std::string>();
  return Program(std::make_shared<Program::Impl>(Program::Impl{std::move(net), options, std::move(state)}));
}

}  // namespace backflow
