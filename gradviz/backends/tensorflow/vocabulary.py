"""TensorFlow's ops in the neutral vocabulary, and its spelling of the advice."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from gradviz.backends.keras.vocabulary import KERAS_FUNCTIONS, KERAS_PLUMBING, KERAS_SPELLING
from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.idioms import IDIOMS, SAME_MODULES
from gradviz.trace.model import Conventions, FusedLoss
from gradviz.trace.roles import Purpose, Role, Scale, Sort

_OPS = {
    Role.READ: "ReadVariableOp",
    Role.STOP: "StopGradient",
    Role.HOST_CALL: "PyFunc PyFuncStateless",
    Role.SHAPE: "Shape ShapeN Size Rank ZerosLike OnesLike VariableShape",
    Role.EXCHANGE: "CollectiveReduceV2 CollectiveGatherV2 CollectiveBcastRecvV2 CollectiveAllToAllV2 NcclAllReduce",
    Role.ARGMAX: "ArgMax ArgMin",
    Role.COMPARE: "Greater GreaterEqual Less LessEqual Equal NotEqual ApproximateEqual IsNan IsInf IsFinite InTopKV2",
    Role.ROUND: "Round Rint Floor Ceil FloorDiv TruncateDiv",
    Role.SIGN: "Sign",
    Role.MODULO: "Mod FloorMod TruncateMod",
    Role.CAST: "Cast",
    Role.ONE_HOT: "OneHot",
    Role.MOVE: "Identity IdentityN Reshape Transpose ExpandDims Squeeze Slice StridedSlice ConcatV2 Pack Unpack Split "
    "SplitV GatherV2 GatherNd ResourceGather Tile BroadcastTo Pad PadV2 ReverseV2 EnsureShape Fill Snapshot",
    Role.ADD: "Add AddV2 AddN BiasAdd",
    Role.SUBTRACT: "Sub",
    Role.NEGATE: "Neg",
    Role.MULTIPLY: "Mul MulNoNan",
    Role.DIVIDE: "RealDiv Div DivNoNan Xdivy Reciprocal Inv",
    Role.LINEAR: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative "
    "Conv2DBackpropInput Conv3DBackpropInputV2 SparseTensorDenseMatMul FusedBatchNormV3",
    Role.SUM: "Sum",
    Role.MEAN: "Mean",
    Role.SELECT: "Select SelectV2",
    Role.CLIP: "ClipByValue Maximum Minimum",
    Role.RELU: "Relu Relu6",
    Role.SQUASH: "Sigmoid Tanh",
    Role.SOFTMAX: "Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    Role.LOG: "Log Log1p Xlogy Xlog1py",
    Role.EXP: "Exp Expm1 Sinh Cosh",
    Role.SQRT: "Sqrt",
    Role.RSQRT: "Rsqrt",
    Role.POWER: "Pow",
    Role.NORM: "EuclideanNorm",
    Role.ARC: "Acos Asin Atanh",
    Role.ANGLE: "Atan2 Angle",
    Role.DETERMINANT: "MatrixDeterminant LogMatrixDeterminant",
    Role.INVERSE: "MatrixInverse MatrixSolve",
    Role.CHOLESKY: "Cholesky",
    Role.SPECTRAL: "Svd SelfAdjointEigV2 Eig MatrixSquareRoot",
}
_ROLES = {op: role for role, ops in _OPS.items() for op in ops.split()}
_ONLY_READ = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
BATCH = "Batch"  # stands in the trace for a tensor from any of the ops that fetch one
_BATCHES = {BATCH, "IteratorGetNext", "IteratorGetNextSync", "OptionalGetValue", "DatasetToSingleElement"}
_NO_DRAWS = ("CudnnRNN", "PartitionedCall", "StatelessIf", "StatelessCase", "StatelessWhile")
_PLUMBING = ("Dataset", "Iterator", "Optional", "VarHandleOp", "VarIsInitializedOp", "DestroyResourceOp", "Dummy")

CONVENTIONS = Conventions(
    idioms=IDIOMS,
    same_modules=SAME_MODULES,
    wiring_library="keras",
    plumbing=("tensorflow/", *KERAS_PLUMBING),
    ops={
        **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), Purpose.NORMALISATION),
        **dict.fromkeys(("Equal", "NotEqual", "ApproximateEqual"), Purpose.EQUALITY),
        **dict.fromkeys(("Square", "Abs", "L2Loss"), Purpose.MAGNITUDE),
        "Softmax": Purpose.SOFTMAX,
        "LogSoftmax": Purpose.LOG_SOFTMAX,
        "Sigmoid": Purpose.SIGMOID,
        "Softplus": Purpose.SOFTPLUS,
    },
    losses={
        "SoftmaxCrossEntropyWithLogits": FusedLoss(Sort.CLASSES, Scale.LOGITS),
        "SparseSoftmaxCrossEntropyWithLogits": FusedLoss(Sort.CLASSES, Scale.LOGITS),
        "SquaredDifference": FusedLoss(Sort.DISTANCE),
    },
    functions={
        **KERAS_FUNCTIONS,
        "reduce_std": Purpose.DEVIATION,
        "reduce_logsumexp": Purpose.LOG_SUM_EXP,
        "log_prob": Purpose.LOG_DENSITY,
        "global_norm": Purpose.LENGTH,
        "clip_by_norm": Purpose.LENGTH,
    },
    batch_statistics=("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    boilerplate=(r"\{\{function_node [^}]*\}\}", r"\[Op:\w+\]( name: ?\S*)?", r"\[\[.*?\]\]"),
    compiler_advice={
        "xla": "Move this op out of the compiled function, or compile without XLA (`jit_compile=False`).",
        "gradient": "A graph differentiates every branch: stop the op's result, `tf.stop_gradient(op(x))`, "
        "or give it a rule.",
    },
)
SPELLING = {
    "step": "optimizer.apply_gradients(zip(gradients, variables))",
    "keep update": "Write the result into the variable: `w.assign_sub(rate * gradient)`.",
    **KERAS_SPELLING,
    "stop": "tf.stop_gradient({x})",
    "freeze": "{x}.trainable = False",
    "unfreeze": "{x}.trainable = True",
    "tape": "with tf.GradientTape() as tape:",
    "paused tape": ", and out of any `stop_recording` block",
    "watch": "tape.watch({x})",
    "update": "{x}.assign_sub(rate * gradient)",
    "math": "tf",
    "softmax": "tf.nn.softmax({x})",
    "log_softmax": "tf.nn.log_softmax({x})",
    "sigmoid": "tf.sigmoid({x})",
    "tanh": "tf.tanh({x})",
    "leaky_relu": "tf.nn.leaky_relu({x})",
    "log": "tf.math.log({x})",
    "sqrt": "tf.sqrt({x})",
    "rsqrt": "tf.math.rsqrt({x})",
    "exp": "tf.exp({x})",
    "round": "tf.round({x})",
    "floor": "tf.floor({x})",
    "maximum": "tf.maximum({x})",
    "minimum": "tf.minimum({x})",
    "clip": "tf.clip_by_value({x})",
    "where": "tf.where({x})",
    "is_finite": "tf.math.is_finite({x})",
    "sum": "tf.reduce_sum({x})",
    "variance": "tf.math.reduce_variance({x})",
    "safe_divide": "tf.math.divide_no_nan({x})",
    "to_float32": "tf.cast({x}, tf.float32)",
    "identity_matrix": "tf.eye({x})",
    "add_weight": "self.add_weight(...)",
    "loss_scaler": "keras.optimizers.LossScaleOptimizer(optimizer)",
    "clip_gradients": "clipnorm=1.0",
    "custom_rule": """\
@tf.custom_gradient
def with_gradient(x):
    return op(x), lambda upstream: {x}""",
    "modulo_rule": """\
@tf.custom_gradient
def same_shapes(x, y):
    result = op(x, y)
    return result, lambda upstream: (upstream, -upstream * (x - result) / y)

def with_gradient(x, y):
    return same_shapes(x + 0.0 * y, y + 0.0 * x)""",
    "modulo": "tf.math.floormod({x})",
    "mixed precision": ', with the dtype policy `"mixed_float16"`',
    "typed Select": "where",
    "typed SelectV2": "where",
    "not_compiled": "jit_compile=False",
}


@dataclass(frozen=True, slots=True)
class OpKind:
    role: Role
    is_stateful: bool
    may_write: bool  # to the variables among its inputs
    has_seed: bool  # its kernel keeps a random stream
    gives_batch: bool
    is_plumbing: bool  # of input pipelines and resources: no part of the graph


@lru_cache(maxsize=4096)
def kind_of(op: str) -> OpKind:
    definition = internals.op_definition(op)  # None for a compiled function
    is_stateful = definition is None or definition.is_stateful
    is_plumbing = any(word in op for word in _PLUMBING)
    has_seed = is_stateful and not is_plumbing and any(attr.name == "seed2" for attr in getattr(definition, "attr", ()))
    # A fused recurrent layer has a seed for its dropout, and control flow is "stateless" without being random.
    is_random = (has_seed or (op.startswith(("Stateless", "Stateful")) and definition is not None)) and not any(
        word in op for word in _NO_DRAWS
    )
    role = Role.RANDOM if is_random else _ROLES.get(op, Role.OTHER)
    may_write = is_stateful and op not in _ONLY_READ and not is_plumbing
    return OpKind(role, is_stateful, may_write, has_seed, op in _BATCHES, is_plumbing)


def draws_anew(op: str, is_xla: bool) -> bool:
    """Say whether an op draws other numbers compiled than op by op. XLA has generators of its own for stateless ops."""
    kind = kind_of(op)
    return kind.has_seed or (is_xla and kind.role is Role.RANDOM and "GetKeyCounter" not in op and "GetAlg" not in op)
