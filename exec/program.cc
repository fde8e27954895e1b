#include <backflow/program.h>

#include "exec/executable.h"

namespace backflow {

class Program::Impl : public Executable {
 public:
  using Executable::Executable;
};

void Program::run(Workspace& workspace) const { impl_->run(workspace); }

Program compile(Net net, const CompileOptions& options) {
  return Program(std::make_shared<Program::Impl>(std::move(net), options));
}

}  // namespace backflow
