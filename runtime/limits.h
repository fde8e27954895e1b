#pragma once

namespace backflow {

/// How deep subnets may nest. Every walk over a net recurses on this depth, and on nothing else.
inline constexpr int kMaxNesting = 256;

}  // namespace backflow
