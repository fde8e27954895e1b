// ONNX's elementwise, layout, indexing, reduction, matrix, quantisation and signal operators. rows.h has the notation.
#include <cmath>
#include <numbers>

#include "controlflow/lone_operator.h"
#include "passes/types.h"
#include "tests/onnx_ops/rows.h"
#include "tests/support/errors.h"

namespace backflow::test {
namespace {

// These are also differentiated three times, with respect to all their floats.
constexpr std::string_view kSmooth[]{
    "Add : f(2,1) ; f(2) => f(2,2) 2 3 3 4",
    "Sub@6 broadcast=1 axis=0 : f(2,2) ; f(2) => f(2,2) 0 1 1 2",
    "Mul : f(2) ; f() 3 => f(2) 3 6",
    "Div : f(2) ; f(2) 4 8 => f(2) .25 .25",
    "Pow : f(3) ; f() 3 => f(3) 1 8 27",
    "Pow : f(2) -2 3 ; w(1) 2 => f(2) 4 9",
    "Mod fmod=1 : f(2) 5.5 -5.5 ; f() 2 => f(2) 1.5 -1.5",
    "Sum : f(2) ; f() 3 ; f(1,2) => f(1,2) 5 7",
    "Mean : f(2) ; f() 3 => f(2) 2 2.5",
    "Max : f(3) ; f() 1.5 ; f(3) 0 5 0 => f(3) 1.5 5 3",
    "Min : f(3) ; f() 1.5 => f(3) 1 1.5 1.5",
    "Where : b(2,1) 1 0 ; f(2) ; f() 9 => f(2,2) 1 2 9 9",
    "Cast to=11 : f(2) => d(2)",
    "Reciprocal : f(2) => f(2) 1 .5",
    "Softsign : f(2) -1 3 => f(2) -.5 .75",
    "Clip : f(3) ; _ ; f() 2.5 => f(3) 1 2 2.5",
    "Clip : f(2) ; f() 5 ; f() 4 => f(2) 4 4",
    "Clip@6 min=1.5 : f(2) => f(2) 1.5 2",
    "HardSigmoid : f(3) -3 1 3 => f(3) 0 .7 1",
    "HardSwish : f(3) -4 1.5 4 => f(3) 0 1.125 4",
    "Elu alpha=2.0 : f(2) -1 200 => f(2) -1.2642411 200",
    "Selu : f(2) -1 2 => f(2) -1.1113307 2.101402",
    "Celu alpha=2.0 : f(2) -2 1 => f(2) -1.2642411 1",
    "LeakyRelu : f(2) -100 2 => f(2) -1 2",
    "PRelu : f(2,2) -1 -2 3 -4 ; f(2) => f(2,2) -1 -4 3 -8",
    "PRelu@6 : f(1,2,2) -1 -2 3 -4 ; f(2) => f(1,2,2) -1 -2 3 -8",
    "ThresholdedRelu alpha=1.5 : f(2) => f(2) 0 2",
    "Shrink bias=1.0 : f(3) -3 .2 3 => f(3) -2 0 2",
    "Gelu : f(1) => f(1) .8413447",
    "Gelu approximate=tanh : f(1) => f(1) .841192",
    "Swish alpha=2.0 : f(1) => f(1) .8807971",
    "Mish : f(1) => f(1) .8650984",
    "Tan : f() .7853982 => f() 1",
    "Asin : f() .5 => f() .5235988",
    "Acos : f() .5 => f() 1.0471976",
    "Atan : f() 1 => f() .7853982",
    "Sinh : f() .6931472 => f() .75",
    "Cosh : f() .6931472 => f() 1.25",
    "Asinh : f() .75 => f() .6931472",
    "Acosh : f() 1.25 => f() .6931472",
    "Atanh : f() .6 => f() .6931472",

    "Reshape : f(2,6) ; i(3) 0 -1 2 => f(2,3,2)",
    "Flatten axis=0 : f(2,2) => f(1,4)",
    "Squeeze@11 axes=(-1) : f(1,2,1) => f(1,2)",
    "Unsqueeze : f(2) ; i(2) -1 0 => f(1,2,1)",
    "Expand : f(2,1) ; i(3) 1 1 2 => f(1,2,2) 1 1 2 2",
    "Transpose : f(2,3) => f(3,2) 1 4 2 5 3 6",
    "Concat axis=-1 : f(2,1) ; f(2,0) ; f(2,2) => f(2,3) 1 1 2 2 3 4",
    "Split num_outputs=4 : f(5) => f(2) ; f(2) 3 4 ; f(1) 5 ; f(0)",
    "Split@11 split=(1,2) axis=1 : f(1,3) => f(1,1) ; f(1,2) 2 3",
    "Slice : f(5) ; i(1) -1 ; i(1) -9 ; _ ; i(1) -2 => f(3) 5 3 1",
    "Slice@9 starts=(1) ends=(9) axes=(1) : f(2,2) => f(2,1) 2 4",
    "Pad : f(2,2) ; i(2) 1 -1 ; f() 9 ; w(1) -1 => f(2,2) 9 1 9 3",
    "Pad : f(2) ; i(2) 3 -3 => f(2) 0 0",
    "Pad@10 pads=(1,0) value=7.0 : f(1) => f(2) 7 1",
    "Pad mode=reflect : f(3) ; i(2) 4 3 => f(10) 1 2 3 2 1 2 3 2 1 2",
    "Pad mode=edge : f(2,2) ; i(4) 1 -1 0 1 => f(3,2) 2 2 2 2 4 4",
    "Pad mode=wrap : f(2) ; i(2) 3 1 => f(6) 2 1 2 1 2 1",
    "CenterCropPad : f(1,5) ; i(2) 2 2 => f(2,2) 2 3 0 0",
    "Tile : f(1,1,1,2,1) ; i(5) 1 1 1 2 2 => f(1,1,1,4,2) 1 1 2 2 1 1 2 2",
    "DepthToSpace blocksize=2 : f(1,8,1,1) => f(1,2,2,2) 1 3 5 7 2 4 6 8",
    "DepthToSpace blocksize=2 mode=CRD : f(1,8,1,1) => f(1,2,2,2)",
    "SpaceToDepth blocksize=2 : f(1,2,2,2) => f(1,8,1,1) 1 5 2 6 3 7 4 8",
    "Trilu : f(1,2,3) ; i() 1 => f(1,2,3) 0 2 3 0 0 6",
    "Trilu upper=0 : f(2,2) => f(2,2) 1 0 3 4",
    "OneHot axis=0 : i(3) 1 -2 7 ; i() 2 ; f(2) 5 9 => f(2,3) 5 9 5 9 5 5",

    "Gather axis=-1 : f(2,3) ; i() -1 => f(2) 3 6",
    "GatherElements axis=1 : f(2,3) ; w(2,1) -1 0 => f(2,1) 3 4",
    "GatherND : f(2,3,2) ; i(2,2) 1 -1 0 1 => f(2,2) 11 12 3 4",
    "GatherND batch_dims=1 : f(2,3) ; i(2,2,1) 2 0 -1 1 => f(2,2) 3 1 6 5",
    "ScatterElements axis=1 : f(2,2) ; i(1,3) -1 0 1 ; f(1,3) 7 8 9 => f(2,2) 8 9 3 4",
    "ScatterElements reduction=add : f(2) ; i(2) 1 -1 ; f(2) => f(2) 1 5",
    "ScatterElements reduction=mul : f(3) ; i(5) 2 0 2 0 2 ; f(5) 2 0 3 0 .5 => f(3) 0 2 9",
    "ScatterElements reduction=max : f(2) ; i(3) 0 0 1 ; f(3) 5 4 0 => f(2) 5 2",
    "ScatterND : f(3,2) ; i(2,1) -1 2 ; f(2,2) 7 7 8 9 => f(3,2) 1 2 3 4 8 9",
    "ScatterND reduction=add : f(2,2) ; i(2,2) 1 0 1 0 ; f(2) => f(2,2) 1 2 6 4",
    "ScatterND reduction=mul : f(2,2) ; i(2,1) 1 1 ; f(2,2) 2 0 .5 3 => f(2,2) 1 2 3 0",
    "ScatterND reduction=min : f(2,2) ; i(1) 0 ; f(2) 0 5 => f(2,2) 0 2 3 4",
    "TensorScatter mode=circular : f(2,3,1) ; f(2,2,1) 7 8 9 0 ; i(2) 2 0 => f(2,3,1) 8 2 7 9 0 6",
    "ReverseSequence batch_axis=0 time_axis=1 : f(2,3,1) ; i(2) 2 0 => f(2,3,1) 2 1 3 4 5 6",
    "TopK largest=0 : f(4) 3 1 4 2 ; i(1) 2 => f(2) 1 2 ; i(2) 1 3",
    "TopK@9 k=1 axis=0 : f(2,2) => f(1,2) 3 4 ; i(1,2) 1 1",
    "Compress axis=1 : f(2,3) ; b(2) 0 1 => f(2,1) 2 5",
    "Unique : f(3) 3 1 2 => f(3) ; i(3) 1 2 0",

    "ReduceSum keepdims=0 : f(2,3) ; i(1) -1 => f(2) 6 15",
    "ReduceSum : f(2,3) ; i(0) => f(1,1) 21",
    "ReduceSum@11 axes=(0) : f(2,2) => f(1,2) 4 6",
    "ReduceSumSquare noop_with_empty_axes=1 : f(2) ; i(0) => f(2) 1 4",
    "ReduceMean@13 axes=(1) keepdims=0 : f(2,2) => f(2) 1.5 3.5",
    "ReduceMean noop_with_empty_axes=1 : f(2) => f(2)",
    "ReduceMax keepdims=0 : f(2,2) => f() 4",
    "ReduceMin : f(2,2) ; i(1) 1 => f(2,1) 1 3",
    "ReduceProd : f(3) => f(1) 6",
    "ReduceL1 : f(2) -1 2 => f(1) 3",
    "ReduceL2 : f(2) -3 4 => f(1) 5",
    "ReduceLogSum : f(2) .5 1.5 => f(1) .6931472",
    "ReduceLogSumExp keepdims=0 : f(2,2) 200 200 0 0 ; i(1) 1 => f(2) 200.69315 .6931472",
    "CumSum exclusive=1 : f(2,2) ; w() -1 => f(2,2) 0 1 0 3",
    "CumProd reverse=1 : f(4) 0 2 0 3 ; i() 0 => f(4) 0 0 0 3",
    "CumProd exclusive=1 : f(3,1) 2 3 4 ; i() 0 => f(3,1) 1 2 6",

    "MatMul : f(2) ; f(2) => f() 5",
    "MatMul : f(2) ; f(1,2,2) => f(1,2) 7 10",
    "MatMul : f(2,1,2) ; f(2) => f(2,1) 5 11",
    "MatMul : f(2,1,2) ; f(2,1) => f(2,1,1) 5 11",
    "Gemm alpha=0.5 beta=2.0 transA=1 transB=1 : f(2,1) ; f(2,2) ; f() 1 => f(1,2) 4.5 7.5",
    "Det : f(2,3,3) 0 2 0 1 0 0 0 0 3 1 2 3 2 4 6 3 6 9 => f(2) -6 0",
    "Einsum equation=ij,kj : f(1,2) ; f(2,2) => f(1,2) 5 11",
    "Einsum equation=ji,jk->ki : f(2,1) ; f(2,2) => f(2,1) 7 10",
    "Einsum equation=bA : f(2,3) => f(3,2) 1 4 2 5 3 6",
    "Einsum equation=ii : f(2,2) => f() 5",
    "Einsum equation=iji->ji : f(2,1,2) => f(1,2) 1 4",
    "Einsum equation=i,j->ji : f(2) ; f(3) => f(3,2) 1 2 2 4 3 6",
    "Einsum equation=i,i,i-> : f(2) ; f(2) ; f(2) => f() 9",
    "Einsum equation=ij,j->i : f(2,1) ; f(3) => f(2) 6 12",
    "Einsum equation=,i->i : f() 3 ; f(2) => f(2) 3 6",
    "Einsum equation=...i,i...->... : f(2,1,2) ; f(2,3) => f(2,3) 9 12 15 19 26 33",
    "Einsum equation=a...bb->b...a : f(1,2,2) => f(2,1) 1 4",
    "DequantizeLinear axis=0 : c(2,1) -3 5 ; f(2) ; c(2) 1 1 => f(2,1) -4 8",
    "DequantizeLinear axis=-1 block_size=2 : C(1,3) ; f(1,2) => f(1,3) 1 2 6",

    "DFT onesided=1 : f(4,1) => f(3,2) 10 0 -2 2 -2 0",
    "DFT@17 : f(1,3,2) 1 1 2 0 9 9 ; i() 2 => f(1,2,2) 3 1 -1 1",
    "DFT inverse=1 : f(2,1,2) 3 1 -1 1 ; _ ; i() 0 => f(2,1,2) 1 1 2 0",
    "DFT inverse=1 onesided=1 : f(3,2) 10 7 -2 2 -2 7 => f(4,1)",
    "DFT inverse=1 onesided=1 : f(2,2) 6 0 -1.5 .8660254 ; i() 3 => f(3,1)",
    "STFT : f(1,5,1) ; i() 2 ; f(2) 1 .5 => f(1,2,2,2) 2 0 0 0 5 0 1 0",
    "STFT onesided=0 : f(1,2) ; i() 1 => f(1,1,2,2) 3 0 -1 0",
};

constexpr std::string_view kOthers[]{
    "Pow : i(2) 4 9 ; f() .5 => i(2) 2 3",
    "Mod : w(2) -7 7 ; w(2) 3 -3 => w(2) 2 -2",
    "Greater : f(3) 1 2 nan ; f() 1 => b(3) 0 1 0",
    "GreaterOrEqual : f(2,1) 1 nan ; f(2) => b(2,2) 1 0 0 0",
    "Xor : b(2,1) 0 1 ; b(2) 0 1 => b(2,2) 0 1 1 0",
    "And : b(2,1) 0 1 ; b(2) 0 1 => b(2,2) 0 0 0 1",
    "Or : b(2,1) 0 1 ; b(2) 0 1 => b(2,2) 0 1 1 1",
    "IsNaN : f(2) nan inf => b(2) 1 0",
    "IsInf detect_positive=0 : f(3) inf -inf nan => b(3) 0 1 0",
    "BitwiseNot : C(2) 0 5 => C(2) 255 250",
    "BitShift direction=LEFT : S(2) ; S() 15 => S(2) 32768 0",
    "BitCast to=2 : c(1) -1 => C(1) 255",
    "CastLike : f(2) -1.9 .5 ; w(0) => w(2) -1 0",
    "Round : f(2) 2.5 -3.5 => f(2) 2 -4",
    "Clip : c(2) -9 9 ; c() 0 => c(2) 0 9",
    "LeakyRelu : f(3) inf -inf nan => f(3) inf -inf nan",
    "Shrink lambd=1.5 bias=1.0 : w(3) -3 1 2 => w(3) -2 0 1",
    "Constant value_ints=() : => i(0)",
    "Constant value_float=2.5 : => f() 2.5",
    "ConstantOfShape value=w(1) : i(2) 2 1 => w(2,1) 1 1",
    "ConstantOfShape : i(0) => f() 0",
    "Range : w() 5 ; w() 0 ; w() -2 => w(3) 5 3 1",
    "EyeLike k=-1 dtype=9 : f(3,2) => b(3,2) 0 0 1 0 0 1",
    "OneHot@9 : f(2) -1 1.9 ; w(1) 2 ; i(2) 0 1 => i(2,2) 0 0 0 1",
    "Shape start=-2 end=9 : f(4,0,2) => i(2) 0 2",
    "Size : f() => i() 1",
    "Reshape allowzero=1 : f(2,0) ; i(2) 0 3 => f(0,3)",
    "Squeeze : w(1,2,1) => w(2)",
    "Pad : b(0,1) ; i(4) 1 0 0 0 ; b() 1 => b(1,1) 1",
    "Tile : f(2,0,1) ; i(3) 0 3 2 => f(0,0,2)",
    "GatherND : f(0,2) ; i(0,1) => f(0,2)",
    "ScatterND reduction=mul : f(2) ; i(0,1) ; f(0) => f(2)",
    "Scatter@9 : b(2) 0 0 ; i(1) 1 ; b(1) 1 => b(2) 0 1",
    "NonZero : f(2,3) 0 nan 0 1 0 -1 => i(2,3) 0 1 1 1 0 2",
    "NonZero : f(2,0) => i(2,0)",
    "NonZero : f() 3 => i(0,1)",
    "Unique sorted=0 : f(2,2) 5 3 5 4 => f(3) 5 3 4 ; i(3) 0 1 3 ; i(4) 0 1 0 2 ; i(3) 2 1 1",
    "Unique axis=-1 : w(2,3) 1 1 1 5 4 5 => w(2,2) 1 1 4 5 ; i(2) 1 0 ; i(3) 1 0 1 ; i(2) 1 2",
    "Unique : f(0) => f(0) ; i(0) ; i(0) ; i(0)",
    "ReduceMax : b(2,0) ; i(1) 1 => b(2,1) 0 0",
    "ReduceL2 : w(2) 1 2 => w(1) 2",
    "ReduceLogSumExp : f(3,2) -inf -inf inf 1 nan 1 ; i(1) 1 => f(3,1) -inf inf nan",
    "ArgMin select_last_index=1 keepdims=0 : f(3) 1 2 1 => i() 2",
    "Hardmax axis=1 : f(1,2,2) 1 5 3 5 => f(1,2,2) 0 1 1 0",
    "Hardmax@11 : f(1,2,2) 1 5 3 5 => f(1,2,2) 0 1 0 0",
    "MatMul : w(1,2) -1 2 ; w(2) => w(1) 3",
    "MatMul : f(2,0) ; f(0) => f(2) 0 0",
    "Gemm alpha=2.0 : i(1,1) 3 ; i(1,1) 4 ; i(1) 1 => i(1,1) 25",
    "Det : f(0,0) => f() 1",
    "Det : f(2,2) 0 0 0 nan => f() nan",
    "QuantizeLinear : f(4) 1 3 -999 999 ; f() 2 ; c() 1 => c(4) 1 3 -128 127",
    "QuantizeLinear output_dtype=5 : f(1,2) -4 4 ; f(2) => s(1,2) -4 2",
    "DynamicQuantizeLinear : f(2) -10 500 => C(2) 0 255 ; f() 2 ; C() 5",
    "DynamicQuantizeLinear : f(1) 0 => C(1) 0 ; f() 1 ; C() 0",
    "MatMulInteger : C(2,2) ; c(2,2) ; C(2) 1 4 ; c(2) 0 1 => w(2,2) 3 3 -1 -1",
    "QLinearMatMul : C(1,2) ; f() 2 ; C() 1 ; C(2,2) ; f(2) 1 90 ; C(2) 0 0 ; f() 2 ; C() 4 => C(1,2) 7 255",
    "HannWindow : i() 4 => f(4) 0 .5 1 .5",
    "HammingWindow periodic=0 output_datatype=11 : w() 3 => d(3) .0869565 1 .0869565",
    "BlackmanWindow : i() 4 => f(4) 0 .34 1 .34",
    // The corners are at 0, 700 and 2100 Hz, which are the bins 0, 1 and 3.
    "MelWeightMatrix : i() 1 ; i() 8 ; i() 5000 ; f() 0 ; f() 4900 => f(5,1) 0 1 .5 0 0",
};

// After `=>` stands the gradient of the first output's sum, with respect to each float input.
constexpr std::string_view kKinks[]{
    "Clip : f(4) 0 1 2 3 ; f() 1 ; f() 2 => f(4) 0 1 1 0 ; f() 1 ; f() 1",
    "LeakyRelu alpha=0.25 : f(1) 0 => f(1) .25",
    "PRelu : f(1) 0 ; f(1) .25 => f(1) .25 ; f(1) 0",
    "Elu alpha=2.0 : f(2) 0 999 => f(2) 2 1",
    "HardSigmoid alpha=0.25 : f(2) -2 2 => f(2) 0 0",
    "HardSwish : f(2) -3 3 => f(2) 0 1",
    "Pow : f(3) 0 0 0 ; f(3) 0 1 2 => f(3) 0 1 0 ; f(3) 0 0 0",
    "Pow : i(1) 2 ; f(1) 2 => f(1) 0",
    "ReduceL2 : f(2,2) 0 0 3 4 ; i(1) 1 => f(2,2) 0 0 .6 .8",
    "ReduceLogSumExp : f(3) -inf 1 1 => f(3) 0 .5 .5",
    "ScatterElements : f(2) ; i(3) 0 0 0 ; f(3) 7 7 7 => f(2) 0 1 ; f(3) 0 0 1",
    "ScatterElements reduction=max : f(1) 7 ; i(2) 0 0 ; f(2) 7 6 => f(1) .5 ; f(2) .5 0",
    "Det : f(3,3) 1 2 0 2 4 0 0 0 1 => f(3,3) 4 -2 0 -2 1 0 0 0 0",
};

constexpr std::string_view kRefusals[]{
    "Add : f(2) ; d(2) => element types",
    "Add axis=0 : f(2) ; f(2) => opset 7",
    "Cast to=17 : f(2) => float8e4m3fn is not supported",
    "BitCast to=7 : f(2) => differ in size",
    "BitShift direction=UP : C(1) ; C(1) => \"LEFT\", \"RIGHT\"",
    "Gelu approximate=sigmoid : f(1) => \"none\", \"tanh\"",
    "Clip min=0.0 : f(1) => before opset 11",
    "Squeeze@11 : f(1) ; i(1) 0 => before opset 13",
    "ReduceMean axes=(0) : f(1) => before opset 18",
    "Unsqueeze : f(1) => \"axes\" is missing",
    "Constant value_string=a : => string is not supported",
    "Split num_outputs=2 : f(2) => num_outputs",
    "Pad : f(2) ; i(1) 1 => needs 2 pads",
    "Pad : f(2) ; i(2) -2 -1 => remove more",
    "Pad mode=edge : f(0) ; i(2) 1 1 => nothing to repeat",
    "Tile : f(2) ; i(2) => repeats",
    "DepthToSpace blocksize=2 : f(1,6,1,1) => cannot be reshaped",
    "Gather : f(2) ; i() -3 => out of range",
    "GatherND : f(2,2) ; i(2) 0 2 => out of range",
    "GatherND : f(2) ; i(2) 0 0 => too many coordinates",
    "GatherND batch_dims=1 : f(2,2) ; i(1,1) 0 => batch dimensions",
    "ScatterND : f(2,3) ; i(2,1) 0 1 ; f(3,2) => updates",
    "TensorScatter : f(1,2,1) ; f(1,2,1) ; i(1) 1 => out of range",
    "ReverseSequence : f(2,1) ; i(1) 3 => each length",
    "MatMul : f() ; f(1) => matrices",
    "Gemm : f(1,1,1) ; f(1,1) => A must be",
    "Det : f(2,3) => square",
    "Einsum equation=ij,jk : f(1,2) => has 2 operands",
    "Einsum equation=i->j : f(2) => label \"j\"",
    "Einsum equation=ii : f(2,3) => diagonal",
    "Einsum equation=...ij : f(2) => fewer axes",
    "Einsum equation=ij,ij-> : f(2,3) ; f(3,2) => do not broadcast",
    "DequantizeLinear block_size=2 : C(1,3) ; f(1,3) => blocks",
    "DFT onesided=1 : f(2,2) => real signal",
    "DFT : f(2,3) => 1 or 2",
    "STFT : f(1,2,1) ; i() 1 ; f(3) => shorter than a frame",
};

void check_values(const Row& row) {
  TensorMap results = interpreted(row.net(), row.inputs, row.op.outputs);
  const std::vector<Tensor> expected = row.expected();
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(is_close(results[row.op.outputs[i]], expected[i]));
  EXPECT_TRUE(plan_agrees(row.net(), row.inputs, row.op.outputs));
  EXPECT_TRUE(plan_agrees(row.net(true), row.inputs, row.op.outputs));
}

TEST(OnnxOperators, GiveTheirValuesAndThreeDerivatives) {
  for (const std::string_view text : kSmooth) {
    SCOPED_TRACE(text);
    const Row row(text);
    check_values(row);
    // A sine afterwards gives even a linear operator higher derivatives.
    Net net = row.net(true);
    net.add("Sin", {"y0"}, {"loss"});
    EXPECT_TRUE(gradients_hold(net, row.inputs, {{"loss"}, row.float_inputs}));
  }
}

TEST(OnnxOperators, GiveTheirValuesForOtherTypesAndAtTheEdges) {
  for (const std::string_view text : kOthers) {
    SCOPED_TRACE(text);
    check_values(Row(text));
  }
}

TEST(OnnxOperators, HaveTheAgreedGradientsAtKinks) {
  for (const std::string_view text : kKinks) {
    SCOPED_TRACE(text);
    Row row(text);
    row.op.outputs.resize(1);
    Net net = row.net();
    net.add("Cast", {"y0"}, {"loss"}, {{"to", "FLOAT"}});
    const auto [training, gradients] = differentiate(net, {{"loss"}, row.float_inputs});
    for (size_t i = 0; i < gradients.size(); ++i) {
      const std::string& name = gradients[i].name;
      EXPECT_TRUE(is_close(compiled(training, row.inputs, {name})[name], row.expected().at(i)));
    }
  }
}

TEST(OnnxOperators, RefuseWhatHasNoMeaning) {
  for (const std::string_view text : kRefusals) {
    const Row row(text);
    EXPECT_TRUE(fails_with([&] { interpreted(row.net(), row.inputs, {"y0"}); }, {row.outcome})) << text;
    EXPECT_TRUE(fails_with([&] { compiled(row.net(true), row.inputs, {"y0"}); }, {row.outcome})) << text;
  }
}

// Export needs every rank while sizes are free, and the plan wants every size once they are given.
TEST(OnnxOperators, KeepRanksKnownWhereSizesAreNot) {
  for (const std::string_view text : kSmooth) {
    const Row row(text);
    const LoneOperator lone(row.op);
    for (const bool has_sizes : {false, true}) {
      std::vector<Type> inputs;
      inputs.reserve(row.op.inputs.size());
      for (const std::string& name : row.op.inputs) {
        const Tensor& x = row.inputs.at(name);
        const Shape shape = has_sizes ? x.shape() : Shape(std::vector<int64_t>(x.rank(), kUnknownDim));
        inputs.push_back(is_float(x.dtype()) ? Type::tensor(x.dtype(), shape) : Type::constant(x));
      }
      const Types types(lone.graph, inputs);
      const Type& result = types[lone.graph.top().results[0]];
      const Tensor expected = row.expected()[0];
      const bool is_old_prelu = row.op.type == "PRelu" && row.op.version < 7;
      if (has_sizes && row.op.type != "Unique") {
        EXPECT_EQ(to_string(result), to_string(Type::tensor(expected.dtype(), expected.shape()))) << text;
      } else if (!is_old_prelu) {
        EXPECT_TRUE(result.is_tensor() && result.shape.rank() == expected.rank()) << text;
      }
    }
  }
}

TEST(OnnxOperators, SelectAndCompareAcrossLongBroadcastRows) {
  for (const char* text : {"Less : f(3,1,600)~ ; f(2,1)~ => _", "PRelu : f(2,3,300)~ ; f(3,1)~ => _",
                           "Where : b(2,1,1) 0 1 ; f(3,1)~ ; f(300)~ => _", "Trilu : f(2,3,257)~ => _"}) {
    const Row row(text);
    EXPECT_TRUE(plan_agrees(row.net(), row.inputs, {"y0"}, 1e-7)) << text;
  }
}

TEST(OnnxOperators, FourierTransformsFollowTheDefinitionAtAnyLength) {
  for (const int64_t length : {1, 7, 12, 45, 64}) {
    const Row row("DFT : d(" + std::to_string(length) + ",1)~ => _");
    std::vector<double> sums(2 * length);
    for (int64_t i = 0; i < length * length; ++i) {
      const int64_t bin = i / length;
      const double angle = 2 * std::numbers::pi * static_cast<double>(bin * (i % length)) / static_cast<double>(length);
      sums[2 * bin] += row.inputs.at("x0").data<double>()[i % length] * std::cos(angle);
      sums[2 * bin + 1] -= row.inputs.at("x0").data<double>()[i % length] * std::sin(angle);
    }
    EXPECT_TRUE(is_close(interpreted(row.net(), row.inputs, {"y0"})["y0"], Tensor::from({length, 2}, sums), 1e-12));
  }
}

// After `=>` stand the mean and the deviation, in the element type of the draws.
TEST(OnnxOperators, DrawFromTheirDistributions) {
  for (const char* text :
       {"RandomUniform low=1.0 high=2.0 shape=(100,100) : => f(2) 1.5 .2887",
        "RandomNormal mean=1.0 scale=0.5 dtype=11 seed=3.0 shape=(10000) : => d(2) 1 .5",
        "RandomUniformLike : d(10000) => d(2) .5 .2887", "RandomNormalLike dtype=1 : i(10000) => f(2) 0 1"}) {
    const Row row(text);
    const Tensor draws = compiled(row.net(), row.inputs, {"y0"})["y0"];
    double mean = 0;
    double square = 0;
    for (const double x : draws.to_vector<double>()) {
      mean += x / 10000;
      square += x * x / 10000;
    }
    const Tensor moments = Tensor::from<double>({2}, {mean, std::sqrt(square - mean * mean)});
    EXPECT_TRUE(is_close(moments.cast(draws.dtype()), row.expected()[0], 0.03)) << text;
  }
  check_values(Row("Bernoulli dtype=9 : f(4) 0 1 1 0 => b(4) 0 1 1 0"));
}

}  // namespace
}  // namespace backflow::test
