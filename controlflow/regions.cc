#include "controlflow/regions.h"

namespace backflow {
namespace {

bool has_form(const Block& block, size_t arguments, size_t results) {
  return block.arguments.size() == arguments && block.results.size() == results;
}

}  // namespace

constinit const Primitive kIf{
    .name = "If",
    .outputs = {0, kMany},
    .traits = kFallible,
    .fits_regions =
        [](const Node& node) {
          const size_t count = node.outputs.size();
          return node.regions.size() == 2 && has_form(*node.regions[0], 0, count) &&
                 has_form(*node.regions[1], 0, count);
        },
};

constinit const Primitive kLoop{
    .name = "Loop",
    .inputs = {0, kMany},
    .outputs = {0, kMany},
    .traits = kFallible,
    .fits_regions =
        [](const Node& node) {
          const size_t count = node.outputs.size();
          return node.regions.size() == 2 && node.inputs.size() == count && has_form(head_of(node), count, count + 1) &&
                 has_form(body_of(node), count, count);
        },
};

}  // namespace backflow
