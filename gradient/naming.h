// The builder's disambiguation: each gradient, and each contribution to one, gets a blob of its own.
#pragma once

#include <string>
#include <string_view>

#include "controlflow/extender.h"
#include "ops/reverse/sweep.h"

namespace backflow {

/// `GRADIENT_autosplit_PART`
std::string autosplit_name(std::string_view gradient, int part);

/// Writes backward passes into their net, under names that say what each value is. None is one that the net has.
///
///   Sum(a, b) is the gradient of x    =>    x_grad = Sum(x_grad_autosplit_0, x_grad_autosplit_1)
class Namer : public Extender {
 public:
  Namer(Lifted& lifted, const Roles& roles) : Extender(lifted, true), roles_(roles) {}

 private:
  void propose_name(Value value, std::string& name) const override;

  const Roles& roles_;
};

}  // namespace backflow
