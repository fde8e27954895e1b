// Pictures of a run's loss and metrics.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace backflow {

struct Curve {
  using Points = std::vector<std::pair<double, double>>;  ///< A step and a value, in the order of the steps.

  std::string name;
  Points points;    ///< At least one.
  Points held_out;  ///< The same measure on the test rows, at some of those steps.
};

/// A panel for each curve, one below the other.
std::string curves_to_svg(const std::vector<Curve>& curves);

}  // namespace backflow
