#include "gradient/naming.h"

namespace backflow {

std::string autosplit_name(std::string_view gradient, int part) {
  return std::string(gradient) + "_autosplit_" + std::to_string(part);
}

void Namer::propose_name(Value value, std::string& name) const {
  const Role role = value->id < std::ssize(roles_) ? roles_[value->id] : Role();
  switch (role.kind) {
    case Role::kGradient:
      name.append(role.of->name).append("_grad");
      break;
    case Role::kPart:
      name.append(role.of->name).append(autosplit_name("_grad", role.part));
      break;
    case Role::kCopy:
      name.append(role.of->name).append("_saved");
      break;
    case Role::kTape:
      name = "tape";
      break;
    case Role::kNone:
      break;
  }
}

}  // namespace backflow
