// One operator with its inputs and results, on one line of text, which compiles far faster than braced tensors:
//
//     Gather@13 axis=1 : f(2,3) ; i(1) -1 => f(2,1) 3 6
//
// A tensor is a letter for its type (see kTypes), a shape, and its elements. Without elements it counts from 1, and
// with `~` it is random in (-1, 1). An input `_` is left out. After `=>` stand the outputs, or words of an error.
#pragma once

#include "tests/support/nets.h"

namespace backflow::test {

struct Row {
  explicit Row(std::string_view text);

  /// The operator alone, with its integers and bools as constants or not.
  Net net(bool with_constants = false) const;
  std::vector<Tensor> expected() const;

  Operator op;
  TensorMap inputs;
  std::vector<std::string> float_inputs;
  std::string outcome;
};

}  // namespace backflow::test
