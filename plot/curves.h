// Pictures of a run's loss and metrics.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace backflow {

struct Curve {
  std::string name;
  std::vector<std::pair<double, double>> points;  ///< A step and a value: at least one, in the order of the steps.
};

/// A panel for each curve, one below the other.
std::string curves_to_svg(const std::vector<Curve>& curves);

}  // namespace backflow
