"""PyTorch's functions in the neutral vocabulary, and its spelling of the advice."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from gradviz.backends.keras.vocabulary import KERAS_FUNCTIONS, KERAS_PLUMBING, KERAS_SPELLING
from gradviz.backends.torch import internals
from gradviz.backends.torch.idioms import IDIOMS, SAME_MODULES
from gradviz.backends.torch.randomness import RECURRENT_OPS
from gradviz.trace.model import Conventions, FusedLoss
from gradviz.trace.roles import Purpose, Role, Scale, Sort, TrainingMode

_OPS = {
    Role.STOP: "detach .data",
    Role.EXIT: ".item() .numpy() .tolist() np.asarray float() int() complex() dlpack",
    Role.ASSIGN: "tensor new_tensor deepcopy",
    Role.RANDOM: "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout "
    "native_dropout rrelu bernoulli multinomial normal poisson binomial uniform exponential geometric cauchy "
    "log_normal random standard_gamma sample_dirichlet",
    Role.ARGMAX: "argmax argmin argsort topk",
    Role.COMPARE: "gt ge lt le eq ne greater greater_equal less less_equal not_equal isnan isinf isfinite isclose",
    Role.ROUND: "round floor ceil trunc fix floor_divide",
    Role.SIGN: "sign sgn heaviside",
    Role.MODULO: "remainder fmod",
    Role.CAST: "to type type_as float double half bfloat16 long int short char byte bool",
    Role.ONE_HOT: "one_hot",
    Role.MOVE: "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze transpose t T mT permute "
    "movedim moveaxis swapaxes swapdims expand expand_as broadcast_to repeat tile contiguous clone "
    "copy repeat_interleave getitem setitem select narrow index_select gather take take_along_dim masked_select cat "
    "concat concatenate stack hstack vstack split chunk unbind tensor_split flip roll pad embedding as_strided unfold "
    "diagonal cpu cuda as_tensor asarray make_dual real imag unpack_dual",
    Role.ADD: "add",
    Role.SUBTRACT: "sub subtract rsub",
    Role.NEGATE: "neg negative",
    Role.MULTIPLY: "mul multiply",
    Role.DIVIDE: "div divide true_divide reciprocal",
    Role.LINEAR: "linear bilinear matmul mm bmm mv dot outer addmm baddbmm einsum tensordot conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    Role.SUM: "sum nansum",
    Role.MEAN: "mean nanmean",
    Role.SELECT: "where masked_fill nan_to_num",
    Role.CLIP: "clamp clip clamp_min clamp_max maximum minimum hardtanh",
    Role.RELU: "relu relu6",
    Role.SQUASH: "sigmoid tanh expit",
    Role.SOFTMAX: "softmax log_softmax cross_entropy",
    Role.LOG: "log log2 log10 log1p xlogy xlog1py",
    Role.EXP: "exp exp2 expm1 sinh cosh",
    Role.SQRT: "sqrt",
    Role.RSQRT: "rsqrt",
    Role.POWER: "pow float_power",
    Role.NORM: "norm vector_norm matrix_norm std hypot",
    Role.ARC: "acos asin atanh arccos arcsin arctanh",
    Role.ANGLE: "atan2 arctan2 angle",
    Role.DETERMINANT: "det slogdet logdet",
    Role.INVERSE: "inv inv_ex inverse solve solve_ex",
    Role.CHOLESKY: "cholesky cholesky_ex",
    Role.SPECTRAL: "svd svdvals eig eigh eigvals eigvalsh",
}
_ROLES = {op: role for role, ops in _OPS.items() for op in ops.split()}
TRAINING_MODES = {
    **{op: TrainingMode.DROPOUT for op in _ROLES if "dropout" in op},
    "batch_norm": TrainingMode.BATCH_STATISTICS,
}
_RENAMED = {
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "floor_divide",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__rsub__": "sub",
    "__rpow__": "pow",
    "__rmod__": "remainder",
    "__rmatmul__": "matmul",
    "__array__": "np.asarray",
    "__float__": "float()",
    "__int__": "int()",
    "__complex__": "complex()",
    "item": ".item()",
    "numpy": ".numpy()",
    "tolist": ".tolist()",
}
_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
# They give no tensor, or are watched further in.
_IGNORED = """
    size dim ndimension numel nelement stride element_size storage_offset data_ptr untyped_storage storage get_device
    is_contiguous is_floating_point is_complex is_inference is_pinned is_shared is_conj is_neg has_names equal allclose
    __len__ __bool__ __index__ __repr__ __format__ __hash__ __contains__ __dir__ __reduce_ex__ __setstate__ __iter__
    __array_wrap__ __delete__ backward grad retain_grad result_type _parse_to _has_compatible_shallow_copy_type
    share_memory_ register_post_accumulate_grad_hook device _record_function_enter_new _record_function_exit
"""
_IGNORED_NAMES = frozenset(_IGNORED.split())
# Python functions of several ops, each of which may be the faulty one.
_OPENED = frozenset({"multi_head_attention_forward", "gumbel_softmax"})
_DRAWS_INSIDE = RECURRENT_OPS | {"scaled_dot_product_attention", "fractional_max_pool2d", "fractional_max_pool3d"}
_ONLY_FIRST_COUNTS = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_TAKES_NUMBERS = frozenset(
    {Role.ADD, Role.SUBTRACT, Role.MULTIPLY, Role.DIVIDE, Role.POWER, Role.SELECT, Role.CLIP, Role.MOVE}
)
# Their arguments decide their role, or they take part in forward mode.
_NEVER_ORDINARY = frozenset({"max", "min", "as_tensor", "asarray", "make_dual", "unpack_dual"})
_IN_PLACE_OPERATORS = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"})
_FUSED_OUTPUTS = 6  # a fused optimizer or scaler kernel writes to at most this many of its first arguments
_BIAS_POSITION = {"linear": 2, "bilinear": 3, "addmm": 0, "layer_norm": 3, "group_norm": 3, "batch_norm": 4}


class Handling(Enum):
    """What the mode does with a call."""

    OP = auto()
    IGNORE = auto()
    OPEN = auto()
    BROADCAST = auto()
    SWITCH_GRAD_MODE = auto()
    GET_GRAD = auto()
    SET_GRAD = auto()
    SET_DATA = auto()
    SET_REQUIRES_GRAD = auto()
    ADD_HOOK = auto()


_SPECIAL = {
    "_set_grad_enabled": Handling.SWITCH_GRAD_MODE,
    "__get__ grad": Handling.GET_GRAD,
    "__set__ grad": Handling.SET_GRAD,
    "__delete__ grad": Handling.SET_GRAD,
    "__set__ data": Handling.SET_DATA,
    "__set__ requires_grad": Handling.SET_REQUIRES_GRAD,
    "requires_grad_": Handling.SET_REQUIRES_GRAD,
    "register_hook": Handling.ADD_HOOK,
    "broadcast_tensors": Handling.BROADCAST,
}


@dataclass(frozen=True, slots=True)
class OpKind:
    """What is known of a function from its name and its schema alone."""

    name: str
    role: Role = Role.OTHER
    handling: Handling = Handling.OP
    writes: tuple[int, ...] = ()  # the positions of the arguments that it overwrites
    counted: slice | None = None  # the positions of the arguments that are inputs, where others only lend their form
    is_reflected: bool = False  # `2 - x`, which gets x first
    takes_numbers: bool = False  # a Python number among its arguments is an operand, not a setting
    draws: bool = False
    keeps_statistics: bool = False  # it may write to running statistics, which no name or version shows
    bias: int | None = None  # the position of an argument that is only added
    is_ordinary: bool = False  # it computes results from its arguments, and nothing else needs noting

    @property
    def takes_all_in_order(self) -> bool:
        return self.counted is None and not self.is_reflected


class Kinds(dict[Any, OpKind]):
    """The kind of each function, worked out when it is first met."""

    def __missing__(self, function: Any) -> OpKind:
        kind = self[function] = _kind_of(function)
        return kind


def _kind_of(function: Any) -> OpKind:
    raw = str(getattr(function, "__name__", "") or type(function).__name__).partition(".")[0]
    if raw in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if raw == "__get__" and attribute == "data":
            return OpKind(".data", Role.STOP)
        if raw == "__get__" and attribute in _TENSOR_PROPERTIES:
            return OpKind(attribute, Role.MOVE)
        return OpKind(attribute, handling=_SPECIAL.get(f"{raw} {attribute}", Handling.IGNORE))
    if raw in _SPECIAL or raw in _IGNORED_NAMES or raw in _OPENED:
        return OpKind(raw, handling=_SPECIAL.get(raw, Handling.OPEN if raw in _OPENED else Handling.IGNORE))
    name = _RENAMED.get(raw) or (raw[2:-2] if raw.endswith("__") else raw)
    for namespace in ("linalg_", "special_", "fft_"):
        name = name.removeprefix(namespace)
    stem = name.strip("_")
    role = _ROLES.get(stem, Role.OTHER)
    counted = slice(1) if stem in _ONLY_FIRST_COUNTS else None
    if stem.endswith("_like") or stem.startswith("new_") or stem == "new":
        counted = slice(1, None)
    writes = _written(function, raw)
    draws = role is Role.RANDOM or stem.removesuffix("_with_indices") in _DRAWS_INSIDE
    keeps_statistics = stem.endswith(("batch_norm", "instance_norm", "fake_quant"))
    is_boundary = role in (Role.STOP, Role.ASSIGN, Role.EXIT)
    return OpKind(
        name,
        role,
        writes=writes,
        counted=counted,
        is_reflected=raw.startswith("__r") and raw in _RENAMED,
        takes_numbers=role in _TAKES_NUMBERS or stem in ("fill", "full", "full_like"),
        draws=draws,
        keeps_statistics=keeps_statistics,
        is_ordinary=not (writes or draws or keeps_statistics or is_boundary or stem in _NEVER_ORDINARY),
        bias=2 if stem.startswith("conv") and role is Role.LINEAR else _BIAS_POSITION.get(stem),
    )


def _written(function: Any, name: str) -> tuple[int, ...]:
    if (declared := internals.written_arguments(function)) is not None:
        return tuple(declared)
    if not (name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))):
        return ()
    return tuple(range(_FUSED_OUTPUTS)) if name.startswith(("_fused", "_amp")) else (0,)


_NORMALISATIONS = "batch_norm layer_norm group_norm instance_norm rms_norm local_response_norm normalize"
CONVENTIONS = Conventions(
    idioms=IDIOMS,
    same_modules=SAME_MODULES,
    tensors_carry_graphs=True,
    mixes_dtypes=True,
    wiring_library="keras",
    plumbing=("torch/", *KERAS_PLUMBING),
    ops={
        **dict.fromkeys(_NORMALISATIONS.split(), Purpose.NORMALISATION),
        **dict.fromkeys(("cross_entropy", "nll_loss"), Purpose.CROSS_ENTROPY),
        **dict.fromkeys(("eq", "ne", "not_equal", "isclose"), Purpose.EQUALITY),
        **dict.fromkeys(("square", "abs", "absolute"), Purpose.MAGNITUDE),
        **dict.fromkeys(("sigmoid", "expit"), Purpose.SIGMOID),
        "std": Purpose.DEVIATION,
        "softmax": Purpose.SOFTMAX,
        "log_softmax": Purpose.LOG_SOFTMAX,
        "logsumexp": Purpose.LOG_SUM_EXP,
        "log_sigmoid": Purpose.LOG_SIGMOID,
        "softplus": Purpose.SOFTPLUS,
    },
    functions={**KERAS_FUNCTIONS, "log_prob": Purpose.LOG_DENSITY},
    losses={
        **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), FusedLoss(Sort.DISTANCE)),
        "cross_entropy": FusedLoss(Sort.CLASSES, Scale.LOGITS),
        "nll_loss": FusedLoss(Sort.CLASSES, Scale.LOG_PROBABILITIES),
        "ctc_loss": FusedLoss(Sort.CLASSES, Scale.LOG_PROBABILITIES),
        "binary_cross_entropy": FusedLoss(Sort.BINARY, Scale.PROBABILITIES),
        "binary_cross_entropy_with_logits": FusedLoss(Sort.BINARY, Scale.LOGITS),
        "multilabel_soft_margin_loss": FusedLoss(Sort.BINARY, Scale.LOGITS),
        "kl_div": FusedLoss(Sort.DIVERGENCE, Scale.LOG_PROBABILITIES, log_target_setting="log_target"),
        "cosine_similarity": FusedLoss(Sort.SIMILARITY),
        "soft_margin_loss": FusedLoss(Sort.MARGIN),
        "hinge_embedding_loss": FusedLoss(Sort.MARGIN),
    },
    ignored_label_setting="ignore_index",
    inner_gradients_are_constants=True,
    batch_statistics=("batch_norm", "native_batch_norm", "cudnn_batch_norm"),
)

# Why a fused op gives NaN or Inf for modest inputs, and the fix.
_NONFINITE = {
    "std var std_mean var_mean": (
        "it divides by n - 1, and there is only one value",
        "Pass `correction=0` and add a small constant under the root, or skip batches of one.",
    ),
    "cross_entropy nll_loss": (
        "every label is ignored or has weight 0, so the mean divides 0 by 0",
        'Pass `reduction="sum"`, and divide by a count that is at least 1.',
    ),
    "ctc_loss": (
        "a target is too long to be aligned with its input",
        "Leave out such pairs, or pass `zero_infinity=True`.",
    ),
    "kl_div": ("a target is negative", "Pass probabilities as the target, or `log_target=True`."),
}
_OUT_OF_BLOCK = "Move what must be trained out of the `{}` block. If it is meant to stay fixed, freeze it instead."
EARLIER = "computed before the check"  # the label of an op that is known only from an old graph
AFTER_REBINDING = {"lift no_grad": "An update under `no_grad` must be in place: `w -= step`, not `w = w - step`."}
SPELLING = {
    **KERAS_SPELLING,
    "stop": "{x}.detach()",
    "freeze": "{x}.requires_grad_(False)",
    "unfreeze": "{x}.requires_grad_(True)",
    "training mode": "Call `model.train()` before training, and again after each evaluation.",
    "tape": "with torch.enable_grad():",
    "watch": "{x}.requires_grad_(True)",
    "update": "with torch.no_grad(): {x} -= rate * {x}.grad",
    "math": "torch",
    "softmax": "torch.softmax({x}, -1)",
    "log_softmax": "torch.log_softmax({x}, -1)",
    "sigmoid": "torch.sigmoid({x})",
    "tanh": "torch.tanh({x})",
    "leaky_relu": "torch.nn.functional.leaky_relu({x})",
    "log": "torch.log({x})",
    "sqrt": "torch.sqrt({x})",
    "rsqrt": "torch.rsqrt({x})",
    "exp": "torch.exp({x})",
    "round": "torch.round({x})",
    "floor": "torch.floor({x})",
    "maximum": "torch.clamp_min({x})",
    "minimum": "torch.clamp_max({x})",
    "clip": "torch.clamp({x})",
    "where": "torch.where({x})",
    "is_finite": "torch.isfinite({x})",
    "sum": "torch.sum({x})",
    "variance": "torch.var({x})",
    "safe_divide": "{a} / torch.where({b} == 0, 1.0, {b})",
    "to_float32": "{x}.float()",
    "identity_matrix": "torch.eye({x}).to(m)",
    "add_weight": "nn.Parameter(...), in an nn.ParameterList or nn.ModuleList if there are several",
    "loss_scaler": "torch.amp.GradScaler()",
    "clip_gradients": "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    "custom_rule": """\
class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return op(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return {x}

with_gradient = WithGradient.apply""",
    "modulo": "torch.remainder({x})",
    "not_compiled": 'torch.compiler.set_stance("force_eager")',
    "clear by hand": "w.grad.zero_()",
    "keep update": "Change the parameter in place, under `torch.no_grad()`: `w -= rate * w.grad`.",
    "leaf": "leaf tensor",
    "batch first": "pass `batch_first=True`, or ",
    "causal": " (`is_causal=True`, or the mask of `nn.Transformer.generate_square_subsequent_mask`)",
    "epsilon": "eps",
    "mixed precision": ": drop `.half()`, and run the model under `torch.autocast`",
    "unwatched": "`{x}` did not require a gradient when this op used it, so autograd did not follow it.",
    "inner gradient": "Take it with `torch.autograd.grad(..., create_graph=True)`.",
    "optimize": "Hand it to the optimizer. `model.parameters()` lists only what the model held when the optimizer was "
    "made, as an `nn.Parameter`, a submodule or in an `nn.ModuleList`.",
    f"optimize {EARLIER}": "Convert or scale first, and wrap last: `nn.Parameter(x.to(...))`, not "
    "`nn.Parameter(x).to(...)`, whose result is no parameter. Then make the optimizer again.",
    "train head": "With PEFT, set `task_type`, or list the layer in `modules_to_save`.",
    **{f"nonfinite {op}": cause for ops, (cause, _) in _NONFINITE.items() for op in ops.split()},
    **{f"keep finite {op}": fix for ops, (_, fix) in _NONFINITE.items() for op in ops.split()},
    "lift state_dict": "`state_dict()` detaches its tensors: use `dict(model.named_parameters())`.",
    "lift no_grad": _OUT_OF_BLOCK.format("no_grad"),
    "lift inference_mode": _OUT_OF_BLOCK.format("inference_mode"),
    "lift set_grad_enabled": "Switch autograd on again before this part runs: `torch.set_grad_enabled(True)`.",
    "lift checkpoint": "A reentrant checkpoint records nothing unless one of its inputs requires a gradient: "
    "pass `use_reentrant=False`.",
    "lift sample": "Draw with `rsample()`, which passes gradients, or train through `log_prob` of the sample.",
}
