"""JAX's primitives and library functions in the neutral vocabulary, and its spelling of the advice."""

from __future__ import annotations

from gradviz.backends.jax.idioms import IDIOMS, SAME_MODULES
from gradviz.backends.keras.vocabulary import KERAS_FUNCTIONS, KERAS_PLUMBING, KERAS_SPELLING
from gradviz.trace.model import Conventions
from gradviz.trace.roles import Purpose, Role

FRAMEWORK = "JAX"
WHILE = "while_loop"  # the op that each result of an opened while loop passes through

_OPS = {
    Role.STOP: "stop_gradient",
    Role.RANDOM: "normal uniform bernoulli randint gumbel truncated_normal shuffle poisson binomial random_bits",
    Role.ARGMAX: "argmax argmin nanargmax nanargmin argsort",
    Role.COMPARE: "gt ge lt le eq ne is_finite greater greater_equal less less_equal equal not_equal isclose isnan "
    "isinf isfinite heaviside",
    Role.ROUND: "round rint around floor ceil trunc fix floor_divide",
    Role.SIGN: "sign",
    Role.MODULO: "rem remainder fmod",
    Role.CAST: "convert_element_type",
    Role.ONE_HOT: "one_hot",
    Role.MOVE: "reshape transpose squeeze broadcast_in_dim slice dynamic_slice dynamic_update_slice gather scatter "
    "concatenate stack unstack split pad rev copy device_put name sharding_constraint reshard optimization_barrier "
    "tile ravel take take_along_axis flip roll_static roll_dynamic swapaxes moveaxis matrix_transpose diag diagonal "
    "tril triu atleast_1d atleast_2d broadcast_arrays",
    Role.ADD: "add add_any",
    Role.SUBTRACT: "sub subtract",
    Role.NEGATE: "neg negative",
    Role.MULTIPLY: "mul multiply",
    Role.DIVIDE: "div true_divide reciprocal",
    Role.LINEAR: "dot_general conv_general_dilated matmul dot einsum tensordot outer inner vdot",
    Role.SUM: "reduce_sum",
    Role.MEAN: "mean",
    Role.SELECT: "select_n where",
    Role.CLIP: "clamp clip max min maximum minimum hard_tanh",
    Role.RELU: "relu relu6",
    Role.SQUASH: "logistic sigmoid expit tanh",
    Role.SOFTMAX: "softmax log_softmax",
    Role.LOG: "log log1p log2 log10 xlogy xlog1py",
    Role.EXP: "exp exp2 expm1 sinh cosh",
    Role.SQRT: "sqrt",
    Role.RSQRT: "rsqrt",
    Role.POWER: "pow power float_power cbrt",
    Role.ARC: "acos asin atanh arccos arcsin arctanh",
    Role.ANGLE: "atan2 arctan2 angle",
    Role.DETERMINANT: "det slogdet",
    Role.INVERSE: "inv solve",
    Role.CHOLESKY: "cholesky",
    Role.SPECTRAL: "svd eigh eig eigvalsh eigvals sqrtm",
}
_ROLES = {op: role for role, ops in _OPS.items() for op in ops.split()}

# Library functions are one op each, as in eager JAX. These are opened, because the root inside is the usual culprit.
OPENED = frozenset({"norm", "std", "nanstd", "corrcoef"})
CALLBACKS = frozenset({"pure_callback", "io_callback", "ffi_call"})
UNREPEATABLE = frozenset({*CALLBACKS, "rng_uniform"})  # the same inputs may give other outputs
OPAQUE = frozenset({"shard_map", "pallas_call", "custom_linear_solve"})
# These take one value in several slots, for the equation and for its solver, so no slot can be moved alone.
IMPLICIT = frozenset({"custom_root", "custom_linear_solve"})


def plain_name(name: str) -> str:
    """Give the name that the user typed: `where` for `_where`."""
    return name.lstrip("_").removesuffix("_deprecated")


def role_of(op: str) -> Role:
    return _ROLES.get(op, Role.OTHER)


CONVENTIONS = Conventions(
    idioms=IDIOMS,
    same_modules=SAME_MODULES,
    mixes_dtypes=True,
    wiring_library="keras",
    plumbing=("jax/", *KERAS_PLUMBING),
    ops={
        **dict.fromkeys(("eq", "ne", "equal", "not_equal", "isclose"), Purpose.EQUALITY),
        **dict.fromkeys(("square", "integer_pow", "abs", "absolute", "fabs"), Purpose.MAGNITUDE),
        **dict.fromkeys(("sigmoid", "logistic", "expit"), Purpose.SIGMOID),
        "softmax": Purpose.SOFTMAX,
        "log_softmax": Purpose.LOG_SOFTMAX,
        "log_sigmoid": Purpose.LOG_SIGMOID,
        "softplus": Purpose.SOFTPLUS,
    },
    functions={
        **KERAS_FUNCTIONS,
        **dict.fromkeys(("log_prob", "logpdf"), Purpose.LOG_DENSITY),
        **dict.fromkeys(("squared_error", "l2_loss", "huber_loss"), Purpose.REGRESSION),  # Optax's
        "logsumexp": Purpose.LOG_SUM_EXP,
        "_std": Purpose.DEVIATION,
        "nanstd": Purpose.DEVIATION,
        "_normalize": Purpose.NORMALISATION,  # Flax's
        "_compute_stats": Purpose.NORMALISATION,
    },
)
_SET_TO_ZERO = (
    'Give them an update of zero: `optax.multi_transform({"train": optimizer, "fixed": optax.set_to_zero()}, labels)`. '
    "Or keep them out of the argument that is differentiated and updated."
)
SPELLING = {
    **KERAS_SPELLING,
    "stop": "jax.lax.stop_gradient({x})",
    "freeze": "optax.set_to_zero()",
    "unfreeze": "jax.grad(loss)({x})",
    "training mode": "Run the model in training mode: `model.train()`, `deterministic=False` with "
    "`use_running_average=False`, or `training=True`, as its library has it.",
    "freeze weights": _SET_TO_ZERO,
    "leave out": _SET_TO_ZERO,
    "tape": "jax.grad(loss)",
    "watch": "jax.grad(loss)({x})",
    "update": "{x} = {x} - rate * gradient",
    "math": "jax.numpy",
    "softmax": "jax.nn.softmax({x})",
    "log_softmax": "jax.nn.log_softmax({x})",
    "sigmoid": "jax.nn.sigmoid({x})",
    "tanh": "jnp.tanh({x})",
    "leaky_relu": "jax.nn.leaky_relu({x})",
    "log": "jnp.log({x})",
    "sqrt": "jnp.sqrt({x})",
    "rsqrt": "jax.lax.rsqrt({x})",
    "exp": "jnp.exp({x})",
    "round": "jnp.round({x})",
    "floor": "jnp.floor({x})",
    "maximum": "jnp.maximum({x})",
    "minimum": "jnp.minimum({x})",
    "clip": "jnp.clip({x})",
    "where": "jnp.where({x})",
    "is_finite": "jnp.isfinite({x})",
    "sum": "jnp.sum({x})",
    "variance": "jnp.var({x})",
    "safe_divide": "{a} / jnp.where({b} == 0, jnp.inf, {b})",
    "to_float32": "jnp.asarray({x}, jnp.float32)",
    "identity_matrix": "jnp.eye({x})",
    "add_weight": "nnx.Param(...)",
    "loss_scaler": "flax.training.dynamic_scale.DynamicScale()",
    "clip_gradients": "optax.clip_by_global_norm(1.0)",
    "custom_rule": """\
@jax.custom_vjp
def with_gradient(x):
    return op(x)

with_gradient.defvjp(lambda x: (op(x), x), lambda x, upstream: ({x},))""",
    "modulo_rule": """\
def with_gradient(x, y):
    return x - y * jax.lax.stop_gradient(jnp.trunc(x / y))""",
    "modulo": "jnp.remainder({x})",
    "never read": "Compute the loss from the argument that is differentiated, not from a global, a closure or an "
    "attribute that holds the same values. Or leave it out of the parameters; `ignore=` makes this a note.",
    "step": "params = optax.apply_updates(params, updates)",
    "keep update": "JAX changes nothing in place: assign the result, as in "
    "`params = optax.apply_updates(params, updates)`, and hand it to the next step.",
    "descend": "Subtract the gradient. `optax.apply_updates` adds what it is given, so give it the optimizer's "
    "updates, and end a chain in `optax.scale_by_learning_rate(rate)`.",
    "hold fixed": "`optax.masked` leaves the other gradients as they are. To hold those parameters fixed, give them "
    "`optax.set_to_zero()` with `optax.multi_transform`.",
    "new optimizer": "Start the optimizer's state again, `optimizer.init(params)`",
    "typed select_n": "where",
    "not_compiled": "with jax.disable_jit():",
}
