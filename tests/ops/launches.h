// Running the kernel that a plan would choose for one primitive, beside its reference kernel. No Program is involved,
// so nothing that a plan does with constants or small tensors can stand in for the kernel.
#pragma once

#include <backflow/net.h>

#include <string>
#include <vector>

namespace backflow::test {

/// What became of a primitive on certain inputs.
enum class Route : uint8_t {
  kRefused,    ///< By its type rule.
  kNoKernel,   ///< It needs none: it is a view, measures its input, or handles whole blobs.
  kReference,  ///< It has no other kernel for them.
  kNative,     ///< A kernel in ops/native/.
  kOtherFast,
};

inline bool is_fast(Route route) { return route >= Route::kNative; }

/// A net of one primitive, from x0, x1 and so on to y0, y1 and so on.
Net lone_primitive(const std::string& primitive, size_t inputs, const Arguments& arguments, int outputs);

/// Fails the test unless a fast kernel gives what the reference gives, or throws what that throws. It is run on memory
/// that holds rubbish, and on that of each input which it may overwrite.
Route compare_kernels(const std::string& primitive, const std::vector<Tensor>& inputs, const Arguments& arguments = {},
                      int outputs = 1);

/// Float32 in another element type. For integers it is first tripled, so that not all of it comes to 0 or 1.
Tensor retyped(const Tensor& tensor, DType dtype);

inline constexpr std::array kEveryType{DType::kFloat32, DType::kFloat64, DType::kInt8,  DType::kInt16,
                                       DType::kInt32,   DType::kInt64,   DType::kUint8, DType::kUint16,
                                       DType::kUint32,  DType::kUint64,  DType::kBool};

}  // namespace backflow::test
