"""What is known about the kinds of autograd node, by their class name without "Backward"."""

from __future__ import annotations

import functools
import re

from bpext.core import torch_api

#: FSDP's identity on a module's inputs. It has to run once, and a graph's edges lead past it.
SHARD_MARKER = "ShardMarker"


def kind_of(node: torch_api.Node) -> str:
    if torch_api.is_python_function(node):
        if torch_api.is_shard_marker(node):
            return SHARD_MARKER
        return "Function"  # Its name is the user's choice, and says nothing of what it does.
    return without_suffix(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def without_suffix(name: str) -> str:
    return re.sub(r"Backwards?\d*$", "", name)


def names(text: str) -> frozenset[str]:
    """Return the words of a text."""
    return frozenset(text.split())


RESHAPES = names("View UnsafeView ReshapeAlias Squeeze Unsqueeze")
PERMUTATIONS = names("T Transpose Permute")
SPLITS = names("Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes")
COPIES = names("Alias Clone ToCopy")
REARRANGEMENTS = RESHAPES | PERMUTATIONS | SPLITS | COPIES
#: Elementwise, and linear in all inputs together.
ELEMENTWISE_LINEAR = COPIES | names(
    "Add Sub Rsub Neg Copy Fill Zero Where MaskedFill Tril Triu NativeDropout Deg2Rad Rad2Deg"
)
#: Elementwise, and linear between kinks.
ELEMENTWISE_PIECEWISE = names(
    "Relu LeakyRelu RreluWithNoise Threshold Hardtanh Hardsigmoid Hardshrink Softshrink Abs Sign "
    "Sgn Clamp ClampMin ClampMax Maximum Minimum Fmax Fmin Floor Ceil Round Trunc Frac NanToNum "
    "Fmod Remainder Copysign"
)
ELEMENTWISE_CURVED = names(
    "Mul Div Pow Addcmul Addcdiv Lerp PreluKernel Reciprocal Sqrt Rsqrt Exp Exp2 Expm1 Log Log2 "
    "Log10 Log1P Logit Logaddexp Xlogy Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh "
    "Atanh Sinc Hypot Erf Erfc Erfinv Lgamma Digamma Sigmoid LogSigmoid Softplus Elu Celu Gelu "
    "Silu Mish Hardswish"
)
ELEMENTWISE = ELEMENTWISE_LINEAR | ELEMENTWISE_PIECEWISE | ELEMENTWISE_CURVED
#: Elementwise if they do not reduce, which is the only case with an axis to ask about.
ELEMENTWISE_LOSSES = names(
    "MseLoss SmoothL1Loss HuberLoss SoftMarginLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits"
)
PIECEWISE_REDUCTIONS = names("Sum Mean Nansum Max Min Amax Amin Median")
REDUCTIONS = PIECEWISE_REDUCTIONS | names(
    "Logsumexp Var Std VarMean StdMean Norm LinalgVectorNorm Prod"
)
#: They copy, drop or add up numbers, in a pattern that no differentiable input decides.
MOVEMENTS = (
    RESHAPES
    | PERMUTATIONS
    | SPLITS
    | names(
        "Expand Repeat Slice Select Unbind Cat Stack Flip Roll Index IndexSelect Gather Take "
        "MaskedSelect MaskedScatter IndexPut IndexPutImpl IndexAdd IndexCopy IndexFill Scatter "
        "ScatterAdd SliceScatter SelectScatter AsStrided Unfold Diagonal DiagEmbed Im2Col Col2Im "
        "ConstantPadNd PixelShuffle PixelUnshuffle ChannelShuffle PackPaddedSequence Cumsum"
    )
)
MATMULS = names("Mm Addmm Bmm Baddbmm Mv Addmv Dot")
#: Linear in each input while the others are held fixed.
MULTILINEAR = MATMULS | names("Linear Convolution Trilinear Embedding EmbeddingBag")
BATCH_NORMS = names(
    "NativeBatchNorm NativeBatchNormLegit NativeBatchNormLegitNoTraining CudnnBatchNorm "
    "MiopenBatchNorm BatchNormWithUpdate BatchNormNoUpdate"
)
LAYER_NORMS = names("NativeLayerNorm FusedRmsNorm")
NORMS = BATCH_NORMS | LAYER_NORMS | {"NativeGroupNorm"}
#: CUDA's kernels for `LSTMCell` and `GRUCell`: two products, a state and two biases go in.
FUSED_CELLS = names("ThnnFusedLstmCell ThnnFusedGruCell")
#: All layers and steps of a recurrent network on a GPU, with its output and its final states.
FUSED_RNNS = names("CudnnRnn MiopenRnn")
#: Where weights meet data in earnest.
LAYERS = MULTILINEAR | NORMS | FUSED_CELLS | FUSED_RNNS | names("MkldnnRnnLayer GroupedMm")

_SPATIAL = re.compile(r"(Adaptive)?(Avg|Max)Pool(\d)D|(Upsample|Re\w+Pad|MaxUnpool)\D*(\d)D")


def spatial_axes(kind: str) -> int:
    """Count the trailing axes that a pooling, padding or resizing works on; 0 for other kinds."""
    match = _SPATIAL.match(kind)
    return int(match[3] or match[5]) if match else 0


def is_attention(kind: str) -> bool:
    return kind.startswith("ScaledDotProduct")


def is_light(kind: str) -> bool:
    """Tell whether the work is about one sweep over the operands."""
    light = kind in ELEMENTWISE or kind in MOVEMENTS or kind in REDUCTIONS
    return light or kind == "CopySlices" or spatial_axes(kind) > 0
