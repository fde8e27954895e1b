// What `train --out` writes.
#pragma once

#include "cli/datasets.h"

namespace backflow::cli {

class Saver {
 public:
  /// Throws now, and not when the training is over, if --out cannot hold the result. Both must outlive this.
  Saver(const Job& job, const Datasets& datasets);

  /// Writes the workspace's parameters, if there is an --out. If it cannot, its error says where it has kept them.
  void save() const;

 private:
  TensorMap parameters() const;
  TensorMap with_encodings(TensorMap parameters) const;
  void write_back(const TensorMap& weights) const;
  void write() const;
  std::string rescue() const;

  const Job& job_;
  const Datasets& datasets_;
  const std::vector<std::string> trained_;
  const std::string ending_;
  const bool writes_back_;
};

}  // namespace backflow::cli
