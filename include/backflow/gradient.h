#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <backflow/net.h>

namespace backflow {

/// A blob to differentiate. It is seeded with ones, or with the blob `seed`, which must have its type and shape.
struct Loss {
  Loss(const char* name) : blob(name) {}
  Loss(std::string name, std::string seed_name = {}) : blob(std::move(name)), seed(std::move(seed_name)) {}

  std::string blob;
  std::string seed;
};

struct GradientOptions {
  std::vector<Loss> losses;      ///< Several are summed.
  std::vector<std::string> wrt;  ///< With respect to the value that each has before the net runs.
};

/// Where a training net leaves the gradient of `blob`: a dense tensor of the same type and shape.
struct Gradient {
  std::string blob;
  std::string name;
};

struct Differentiated {
  Net net;
  std::vector<Gradient> gradients;  ///< In the order of `wrt`.
};

/// Appends the backward pass. The result is an ordinary net, which can be saved, run, or differentiated again.
/// Needs no shapes or weights.
Differentiated differentiate(Net net, const GradientOptions& options);

/// Renames output `index` of an operator. In an If or a While it also renames every writer of that blob and every
/// reader of what they wrote, in every subnet, at any depth.
void rename_output(Operator& op, size_t index, const std::string& name);

/// For backward passes written by hand: where several operators write one of `gradients` before it is read, each gets
/// its own output `NAME_autosplit_N`, and a Sum after the last one writes NAME. Subnets are treated alike.
void disambiguate(Net& net, const std::vector<std::string>& gradients);

}  // namespace backflow
