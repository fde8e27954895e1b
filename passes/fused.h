// Primitives that only passes make. They are never saved or differentiated. All the floats of one have the same
// type, but for a rate.
#pragma once

#include "graph/primitive.h"
#include "kernels/gemm.h"

namespace backflow {

/// A compiled loop holds a tensor of up to so many elements in registers, so passes do not pack it or put its work off.
inline constexpr int64_t kMostUnrolled = 64;
/// A pass over fewer elements costs about as much as any step, so there is no gain in trading it for one.
inline constexpr int64_t kCostlyPass = 1024;

/// The reference kernel of these primitives is the nodes that they replace, so this stands where one is expected.
void never_called(Evaluation& node);

/// Gemm(a, b, [bias], [addend]) = activation(a * b + bias + addend), on matrices.
extern const Primitive kGemm;
struct GemmSettings {
  static GemmSettings of(Args args);
  Arguments arguments() const;
  /// For operands of these shapes.
  kernels::Gemm product(const Shape& a, const Shape& b) const;
  bool fits_small_kernel(const Shape& a, const Shape& b) const;
  /// Runs a product(). `input(i)` gives the memory of the node's input i.
  template <class T, class Input>
  void multiply(const kernels::Gemm& product, const Input& input, T* c,
                const kernels::Epilogue* epilogue = nullptr) const {
    const kernels::GemmOperands<T> operands{
        input(0), input(1), c, has_bias ? input(2) : nullptr, has_addend ? input(has_bias ? 3 : 2) : nullptr, epilogue};
    packed_columns > 0 ? kernels::gemm_packed(product, operands) : kernels::gemm(product, operands);
  }

  bool transpose_a = false;
  bool transpose_b = false;
  bool has_bias = false;
  bool has_addend = false;
  int64_t packed_columns = 0;  ///< If not 0, b comes from PackMatrix, and had this many columns.
  kernels::Activation activation = kernels::Activation::kNone;
  bool addend_is_column = false;
};

/// PackMatrix(b) with `transpose_b`: b laid out for Gemm.
extern const Primitive kPackMatrix;

/// SumOfProducts(a, b): a * b, of one shape, summed to the shape `kept`, or with `mean` averaged.
extern const Primitive kSumOfProducts;

/// CheckRows(indices, [lengths]): the same as int64, in range and not negative.
extern const Primitive kCheckRows;
struct CheckRowsSettings {
  static CheckRowsSettings of(Args args) { return {args.integer("rows"), args.flag("wrap")}; }
  Arguments arguments() const { return {{"rows", rows}, {"wrap", wrap}}; }

  int64_t rows;
  bool wrap;
};

/// Steps of SGD on (w, rate, operands...). Each leaves w alone if an operand is absent. None can fail, since others may
/// have run before it, so indices come from CheckRows.
extern const Primitive kDenseStep;    ///< (gradient)
extern const Primitive kProductStep;  ///< (a, b), as for MatMul
extern const Primitive kRowsStep;     ///< (rows, indices), as for ScatterAdd along axis 0
extern const Primitive kBagsStep;     ///< (rows, indices, lengths), as for ScatterBags

/// IsPresent(x): whether x is other than an absent gradient.
extern const Primitive kIsPresent;

/// StackRecords(tape): for each field, the tensors of all records joined along axis 0. Records with an absent field
/// are left out, and without any record the outputs are absent.
extern const Primitive kStackRecords;

/// Runs its region, which holds elementwise nodes of one shape that read the node's inputs. A Gemm, and
/// a Reshape of it, may come before them: they are then its epilogue.
extern const Primitive kFusedChain;

}  // namespace backflow
