"""The trace: what ran, in order, and what each backward pass did there. It holds statistics and no tensors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import StrEnum, auto

from gradviz.trace.roles import Purpose, Role, Scale, Sort, TrainingMode
from gradviz.trace.source import NO_STACK, Stack
from gradviz.trace.stats import Stats

Edge = tuple[int, int]  # a node's index and one of its input slots
_LAST_PART = re.compile(r"(?<=.)[/.][A-Za-z_]\w*(?=(#\d+)?$)")  # "#2" tells two parameters of one name apart


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    """One call of a layer or module. A layer that is called twice has two scopes of the same name."""

    name: str
    type_name: str
    parent: Scope | None = None

    @property
    def chain(self) -> list[Scope]:
        """From the outermost scope to this one."""
        chain: list[Scope] = []
        scope: Scope | None = self
        while scope is not None:
            chain.append(scope)
            scope = scope.parent
        return chain[::-1]

    @property
    def path(self) -> str:
        return "/".join(scope.name for scope in self.chain)


@dataclass(slots=True, eq=False)
class Tensor:
    """A node's output. Nodes and passes name it by its position in `Trace.tensors`."""

    producer: int
    shape: tuple[int, ...]
    dtype: str
    differentiable: bool  # its dtype can carry a gradient
    value: Stats | None  # None for strings and handles
    parameter: str | None = None  # the parameter of which this is the current value


class Link(StrEnum):
    """How gradviz knows that a value which autodiff takes for new came from the node's inputs."""

    SAME_VALUE = auto()  # the very array that left, or an equal one
    HOST_CODE = auto()  # the source code computes it from what left
    EARLIER = auto()  # it was computed from a parameter before the run


@dataclass(slots=True, eq=False)
class Node:
    """An op or a leaf. Every input was produced by an earlier node."""

    index: int
    id: str  # survives a rerun
    op: str  # the framework's name
    role: Role
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    stack: Stack = NO_STACK
    scope: Scope | None = None
    label: str = ""  # a leaf's name, or what the user typed where that differs from `op`
    attributes: tuple[tuple[str, str], ...] = ()
    tapes: frozenset[int] = frozenset()  # the tapes that were recording
    link: Link | None = None  # set where the inputs are inferred
    rule: int | None = None  # the CUSTOM node whose rule replaces this op's derivative
    derivative_of: int | None = None  # for an op of an inner backward pass, the op that it differentiates
    blocked: tuple[int, ...] = ()  # slots for which the op's own rule, asked directly, gave no gradient
    condition: float | None = None  # of the matrix that an op in NEEDS_REGULAR_MATRIX takes
    bias: int | None = None  # the slot that a fused op only adds to its result
    in_place: bool = False  # its result overwrites one of its inputs


@dataclass(frozen=True, slots=True)
class IdleFlag:
    """An attribute that reads like a freeze, on an object where the framework gives it no meaning."""

    setting: str  # "requires_grad = False"
    owner: str  # the class of the layer or weight that has it; "" where an update overrode the flag
    stack: Stack = NO_STACK  # the line that seems to have set it


@dataclass(slots=True, eq=False)
class Weight:
    """A parameter, as the backend found it. Its values are the tensors that carry its name."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool = True
    named: bool = False  # in `wrt`
    is_variable: bool = True  # False for a plain tensor used as a source
    network: str | None = None  # the innermost whole model that owns it
    untracked_by: str | None = None  # a layer that holds it and does not list it among its weights
    made_at: Stack = NO_STACK  # where its layer, or the symbolic variable, was made
    idle_flag: IdleFlag | None = None


def layer_of(parameter: str) -> str:
    """Name the layer that owns a parameter: "fc1" for "fc1.weight". One without a layer stands for itself."""
    layer = _LAST_PART.sub("", parameter)
    return parameter if layer == "self" else layer


class FailureKind(StrEnum):
    FORWARD = auto()  # an op raised
    BACKWARD = auto()  # a derivative raised
    NO_RULE = auto()  # the framework has no derivative for the op
    NO_FORWARD_RULE = auto()  # the same, in forward mode
    OVERWRITTEN = auto()  # the node edited in place a value that a derivative needs
    FREED = auto()  # an earlier pass has freed what the node's derivative needs
    NO_KERNEL = auto()  # the op cannot run with this dtype on this device
    CODE = auto()  # Python code raised, between ops
    CRASH = auto()  # the process died
    OUT_OF_MEMORY = auto()  # an op, a derivative or the code between them was refused memory


@dataclass(frozen=True, slots=True)
class Failure:
    kind: FailureKind
    exception: str  # "Type: message"
    node: int | None = None
    stack: Stack = NO_STACK
    hint: str = ""  # what the backend knows besides: kernels that exist, a rule under a sibling's name
    about_missing_gradients: bool = False  # the kind of exception that absent gradients cause
    advice: str = ""  # the fix, where the backend knows this very exception
    behind: int | None = None  # a stop that the op lies wholly behind, and that does not shield it


class Work(StrEnum):
    """What was running when memory ran out. All but the first are gradviz's own."""

    CODE = auto()
    MEASURING = auto()  # statistics, while the code ran
    BUILDING = auto()  # the trace or its diagnosis
    COMPARING = auto()  # with compiled code or finite differences
    PROBING = auto()  # for a `Spread`


@dataclass(frozen=True, slots=True)
class Shortage:
    """The first time that memory ran out. Sizes are in bytes, and a peak of 0 is not known."""

    exception: str
    work: Work
    stack: Stack = NO_STACK
    requested: int | None = None
    device_peak: int = 0
    process_peak: int = 0
    held: int = 0  # in tensors that gradviz kept when the code ended


@dataclass(frozen=True, slots=True)
class Move:
    """How a parameter moved from one pass to the next that asks for it. For a large one these are estimates."""

    norm: float  # of the parameter, before
    distance: float
    share: float | None = None  # of the elements with a gradient, those that changed
    gradient: float | None = None  # its norm, without any loss scale
    slope: float | None = None  # the gradient times the move: negative for a descent
    inward: float | None = None  # the cosine between the move and the way to zero: 1 for a pure decay
    landing: int | None = None  # that next pass; None at the end of the run
    slope_after: float | None = None  # its gradient times the move: positive beyond the lowest point


@dataclass(slots=True, eq=False)
class BackwardPass:
    """One differentiation, as the framework's own autodiff ran it."""

    roots: tuple[int, ...]  # the tensors that were differentiated
    loss: float | None
    stack: Stack = NO_STACK
    tape: int = 0
    by_user: bool = False  # False where gradviz differentiated
    forward_mode: bool = False
    projected: bool = False  # the output was no scalar and was projected on a fixed random direction
    loss_scale: float | None = None  # the factor of a dynamic loss scaler
    end: int = 0  # how many nodes ran before it
    requested: tuple[str, ...] = ()  # the parameters that this pass is to train
    unwatched: frozenset[str] = frozenset()  # parameters that its tape did not follow
    gradients: dict[str, Stats | None] = field(default_factory=dict)  # by parameter; None: there was none
    unknown: frozenset[str] = frozenset()  # parameters upstream of a derivative that raised
    arrived: dict[int, Stats] = field(default_factory=dict)  # by tensor, summed over its consumers
    left: dict[Edge, Stats | None] = field(default_factory=dict)  # None: asked for, and none came; absent: not asked
    failures: list[Failure] = field(default_factory=list)
    moves: dict[str, Move] = field(default_factory=dict)  # by parameter, if an update followed
    # These two are noted in the first round of a loop.
    dropped: tuple[int, ...] = ()  # new weights that were computed from its gradient, and never used or kept
    is_wasted: bool = False  # an optimizer stood by, and its gradient was neither applied nor read


@dataclass(frozen=True, slots=True)
class BadSlot:
    """A tensor of an optimizer's state that held NaN or Inf before the optimizer's first update."""

    name: str
    parameter: str | None  # the one that it is kept for, where that is known
    has_nan: bool


@dataclass(frozen=True, slots=True)
class Optimizer:
    """What the backend read from the object that made an update."""

    bad_state: tuple[BadSlot, ...] = ()
    epsilon: float | None = None
    unread: int = 0  # how many of its parameters no op of the run has read
    is_scheduled: bool = False  # something sets its rate as training goes on
    accumulates: bool = False  # it collects several gradients before it moves anything


@dataclass(frozen=True, slots=True)
class Update:
    """An optimizer's step, or a hand-written one."""

    parameters: tuple[str, ...]
    stack: Stack = NO_STACK
    tensors: tuple[int, ...] = ()  # what was applied
    optimizer: Optimizer | None = None
    passes: int = 0  # how many ran before it
    rate: float | None = None  # the optimizer's largest learning rate
    contents: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by parameter: the passes summed in its `.grad`


@dataclass(frozen=True, slots=True)
class Toggles:
    """What a rerun changes, as node ids."""

    stop: frozenset[str] = frozenset()
    release: frozenset[str] = frozenset()
    through: frozenset[str] = frozenset()  # ops whose gradient is passed straight through

    def __bool__(self) -> bool:
        return bool(self.stop or self.release or self.through)


class Comparison(StrEnum):
    FINITE_DIFFERENCES = auto()
    DEVICE = auto()  # an accelerator against the CPU
    COMPILED = auto()


@dataclass(frozen=True, slots=True)
class Disagreement:
    """A result of finite differences, the CPU or compiled code that differs from the op-by-op run."""

    comparison: Comparison
    evidence: str
    nodes: tuple[int, ...] = ()  # the op, or all ops of the compiled call
    stack: Stack = NO_STACK
    parameters: tuple[str, ...] = ()
    harmless: bool = False  # the compiled run is the healthy one, or the difference looks meant
    exception: str | None = None  # what the compiled run raised
    nonfinite: bool = False  # the faulty side has NaN or Inf
    slot: int | None = None  # the input whose derivative is wrong
    gradients: dict[str, Stats | None] = field(default_factory=dict)  # the compiled run's, where their state differs
    advice: str = ""  # the fix, where the backend knows the cause
    op_by_op_exception: str | None = None  # what only the op-by-op run raised


class Across(StrEnum):
    EXAMPLES = auto()
    TIME = auto()


class Way(StrEnum):
    """How an output comes to depend on other examples, or on its own label."""

    RESHAPE = auto()  # elements land in another row, or at another position
    TOTAL = auto()  # a sum, mean or norm over the axis
    NORMALISATION = auto()  # a softmax or a normalisation over the axis
    SEQUENCE = auto()  # a recurrence or an attention runs over the axis
    MASK = auto()  # an attention's mask lets later positions through
    WINDOW = auto()  # a convolution, or another linear map, covers later positions
    SUMMARY = auto()  # a learned code of the whole sequence
    UNSHIFTED = auto()  # a one-way model is scored against the token that it was just given
    UNHIDDEN = auto()  # the tokens to be guessed stand in the input


@dataclass(frozen=True, slots=True)
class Spread:
    """An output of the model that has a gradient on another example's input, or on the input that holds its label."""

    across: Across
    way: Way
    node: int  # where it begins
    path: tuple[int, ...]  # the nodes from the input to that one
    backward: int  # the position of the pass whose prediction was seeded
    output: int  # the example, or the position in its sequence
    length: int  # of the batch, or of the input sequence
    reached: int  # on how many other examples, or positions from its label on, it has a gradient
    share: float  # the norm of the gradient there, over that of the whole
    shift: int = 0  # the label of position t is the input at t + shift
    is_certain: bool = True  # False where a sound model could have the same graph
    # For the first few outputs, the share of each of the first few inputs in its gradient. Empty unless it is certain.
    depends: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class History:
    """The samples of a watched run. Each tuple has an entry for each of `steps`, unless `losses` is empty."""

    steps: tuple[int, ...] = ()
    norms: dict[str, tuple[float | None, ...]] = field(default_factory=dict)  # by layer; None: not in that step
    losses: tuple[float | None, ...] = ()
    changes: dict[str, tuple[float | None, ...]] = field(default_factory=dict)  # by layer: relative, by that step
    types: dict[str, str] = field(default_factory=dict)  # by layer: its class


@dataclass(frozen=True, slots=True)
class Incident:
    """The step at which a watched run stopped, of which the trace is a replay."""

    step: int
    fault: str  # a clause: "the loss was NaN or Inf"
    history: History
    worker: str = ""  # where it began, if there are several: "worker 1", "replica 0"
    is_scaled: bool = False  # a loss scaler could not recover from it
    is_repeated: bool = True  # the replay shows it


@dataclass(frozen=True, slots=True)
class FusedLoss:
    """An op whose first input is a prediction and whose second is its target. A setting is an attribute's name."""

    sort: Sort
    takes: Scale = Scale.VALUES
    softmax_setting: str = ""  # without which it takes probabilities
    log_target_setting: str = ""  # with which the target is a logarithm too


@dataclass(frozen=True, slots=True)
class Conventions:
    """What a backend's vocabulary knows about its framework, so that the diagnosis needs none of its names."""

    ops: dict[str, Purpose] = field(default_factory=dict)  # by `Node.op`
    functions: dict[str, Purpose] = field(default_factory=dict)  # by the name of a library's function, never a user's
    inner_gradients_are_constants: bool = False  # unless the call that takes one asks for a graph
    batch_statistics: tuple[str, ...] = ()  # the fused ops that normalise their first input over the batch
    boilerplate: tuple[str, ...] = ()  # patterns for the parts of an exception's message that tell a user nothing
    compiler_advice: dict[str, str] = field(default_factory=dict)  # by a lower-case word in what compiled code raised
    losses: dict[str, FusedLoss] = field(default_factory=dict)  # by `Node.op`
    plumbing: tuple[str, ...] = ()  # how the files begin that only run an op, and do not say what it is for
    tensors_carry_graphs: bool = False  # a backward pass frees them, and NumPy takes no tensor that has one
    mixes_dtypes: bool = False  # arithmetic takes integers beside floats
    wiring_library: str = ""  # whose ops alone take the symbolic tensors of a line that wires a model
    ignored_label_setting: str = ""  # the attribute in which a cross-entropy has the label that it skips
    # For patches: ways to write an expression, the best first, with `{holes}` and with each module's full name.
    idioms: dict[str, tuple[str, ...]] = field(default_factory=dict)
    same_modules: dict[str, str] = field(default_factory=dict)  # to the name by which the idioms know that module


@dataclass(slots=True, eq=False)
class Trace:
    framework: str  # for display: "TensorFlow"
    nodes: list[Node] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)
    passes: list[BackwardPass] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    failure: Failure | None = None  # the first exception in the code or its differentiation
    disagreements: list[Disagreement] = field(default_factory=list)
    spread: Spread | None = None
    unchecked: list[str] = field(default_factory=list)
    toggles: Toggles = Toggles()
    cut_off: bool = False  # max_ops ended the run
    has_values: bool = True  # False where made-up data was used, so that only the structure counts
    spelling: dict[str, str] = field(default_factory=dict)  # the framework's words for the advice
    incident: Incident | None = None
    conventions: Conventions = field(default_factory=Conventions)
    # By parameter, frozen or not: |after - before| / |before|. Empty without an update, or if they were not measured.
    changes: dict[str, float] = field(default_factory=dict)
    stopped_early: bool = False  # the code had not come to its end
    needs_every_gradient: bool = False  # training fails if any parameter gets none, as when workers wait for each
    switched_off: tuple[tuple[int, TrainingMode], ...] = ()  # a layer's result, and what the layer left out
    fixes: tuple[str, ...] = ()  # where the code was patched for this run: "model.py, line 12"
    fix_caveats: tuple[str, ...] = ()  # sentences on what else was not as in the run without the patches
    shortage: Shortage | None = None

    @property
    def is_what_if(self) -> bool:
        """Whether it is not of the code as written."""
        return bool(self.toggles or self.fixes)

    @property
    def exception(self) -> str | None:
        """The first exception in the code, its differentiation or its compiled run."""
        failures = [self.failure, *(failure for backward in self.passes for failure in backward.failures)]
        return next((each.exception for each in (*failures, *self.disagreements) if each and each.exception), None)

    def producer(self, tensor: int) -> Node:
        return self.nodes[self.tensors[tensor].producer]

    def lint(self) -> None:
        """Raise ValueError, naming the node, if the graph breaks an invariant."""
        if len({node.id for node in self.nodes}) != len(self.nodes):
            raise ValueError("two nodes have the same id")
        for position, node in enumerate(self.nodes):
            if node.index != position:
                raise ValueError(f"node {node.id} is out of place")
            if not all(0 <= tensor < len(self.tensors) for tensor in node.inputs + node.outputs):
                raise ValueError(f"node {node.id} names a tensor that does not exist")
            if not all(0 <= self.tensors[tensor].producer < position for tensor in node.inputs):
                raise ValueError(f"node {node.id} has an input that no earlier node made")
            if any(self.tensors[tensor].producer != position for tensor in node.outputs):
                raise ValueError(f"node {node.id} has another node's output")
