// Rules write the newest form of each operator. This finds the oldest opset that can say the same.
#pragma once

#include <cstdint>

namespace backflow::onnx_export {

class Builder;

/// Rewrites the steps, which must be pruned, for the opset `asked`, or for the lowest that serves if that is 0.
/// Returns the opset. Throws one error that lists the operators for which `asked` is too low.
int64_t settle_opset(Builder& build, int64_t asked);

/// The version of the file format that came with an opset.
int64_t ir_version_of(int64_t opset);

}  // namespace backflow::onnx_export
