"""The whole contract between the core and a backend.

A backend is a package that acts as a `Backend`. For a check, the core calls it in this order:

1. `Backend.make_recorder` gives a `Recorder`, whose hooks write the code's ops to a log while the code runs.
2. `Recorder.stop` gives the `Answers`, which `finish.py` questions in order to build the trace.
3. `Answers.differentiator` gives a `Differentiator` for the backward passes. Each toggle asks for a new one.

To keep a long run's memory small, the recorder makes a `Keeper` of its log and its `Holds`, calls it between ops, after
each pass and before a write, and hands it to the `Answers`. The keeper decides what is let go. Whatever then reads the
elements of values first has `keeper.recall` bring them back; the core does so for `pull`, and forgets them afterwards.

For `watch`, the backend's package `watching` acts as a `Watching`, and gives a `Guard` that runs around each step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from gradviz.record.assemble import Measures, forward_steps
from gradviz.record.edits import Edits
from gradviz.record.ending import failure_after_toggles, first_failure, refuse_nothing_to_check
from gradviz.record.keeping.holds import Holds
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import Gradients, Holder, Log, PassRecord, Step, Value
from gradviz.record.movement import Gauge
from gradviz.record.passes import has_later_effects, outer_passes
from gradviz.record.readings import Reading, StepCall
from gradviz.record.request import Options
from gradviz.record.run import Run
from gradviz.trace.model import BackwardPass, Failure, Toggles, Trace
from gradviz.trace.stats import Array, Stats


class Backend(Protocol):
    """A backend's package."""

    def make_recorder(self, run: Run) -> Recorder:
        """Make the hooks for one run. Every imported framework is asked, whichever the code turns out to use."""

    def adapt(self, target: object, args: tuple[object, ...], options: Options) -> Callable[[], object] | None:
        """Make a call of a target that only this framework understands, such as a model with a batch. Else None."""

    def without_old_traces(self) -> AbstractContextManager[object]:
        """Give a context for patched functions, in which compiled code is traced anew, and whose traces go with it."""


class Interest(NamedTuple):
    """How much a run had to do with one framework, the strongest sign first. Another may have prepared the batch."""

    encloses_others: bool = False  # its ops may run another framework's code, gradients included
    owns_result: bool = False
    took_gradient: bool = False
    ops: int = 0


class Recorder(Protocol):
    """One framework's hooks during one run. They write to the log, and call the `Run` at each op, pass and update."""

    def __enter__(self) -> object:
        """Patch the framework."""

    def __exit__(self, *exception: object) -> None:
        """Undo every patch, and put back the framework's own state: the contents of tensors, and random streams."""

    def interest(self, result: object) -> Interest:
        """Say how much the run had to do with this framework. Only the recorder with the most is asked to `stop`."""

    def stop(self, result: object, error: BaseException | None) -> Answers:
        """Stop recording, given what the code returned or raised. A symbolic framework evaluates its graph here.

        The core builds the trace before `__exit__`, so the weights are still those that the run left.
        """


class Answers(ABC):
    """What a backend knows of a run that has ended. The methods stand in the order in which the core calls them.

    One with a body has a default that suits most frameworks.
    """

    def __init__(
        self, run: Run, log: Log, result: object, error: BaseException | None, keeper: Keeper | None = None
    ) -> None:
        """Without a `keeper`, the log has kept every tensor."""
        self.run = run
        self.log = log
        self.keeper = keeper or Keeper(log, Holds())
        self.result = result
        self.error = error

    # Choosing the backward passes

    def reading(self) -> AbstractContextManager[object]:
        """Give the context in which gradviz may work on the run's tensors without disturbing the framework."""
        return nullcontext()

    @abstractmethod
    def shape_of(self, value: Value) -> tuple[int, ...]:
        """Read a value's shape."""

    @abstractmethod
    def stats_of(self, value: Value) -> Stats | None:
        """Measure a value. None if it has no numbers."""

    def loss_to_differentiate(self) -> Value | None:
        """Find the value that the code returned for gradviz to differentiate. None if it left no such loss."""
        return None

    def passes_to_report(self, own: PassRecord | None) -> list[PassRecord]:
        """Pick from the code's passes and gradviz's `own`. A pass whose result feeds a loss is part of that loss."""
        return outer_passes([*self.log.passes, *filter(None, [own])])

    @abstractmethod
    def name_parameters(self, records: Sequence[PassRecord]) -> Sequence[Holder]:
        """Give a `Weight` to each holder that is a parameter, and their sources to the code's passes that name none.

        Returns the holders in the order in which the report lists them. Those without a `Weight` are skipped.
        """

    def seed_from(self, direction: Array, root: Value) -> Any:
        """Convert the direction on which a root is projected into a seed for its pass. None if it takes no gradient."""
        return direction

    def refuse_misuse(self, records: Sequence[PassRecord]) -> None:
        """Raise a `UsageError` if code that ran to its end left nothing to check."""
        refuse_nothing_to_check(self.log, records, self.result)

    def label_leaves(self, records: Sequence[PassRecord]) -> None:  # noqa: B027
        """Give inputs the user's names, and link those that were computed from a parameter before the run."""

    def reads_gradients(self) -> bool:
        """Say whether the code looked at any `.grad`, or has hooks that are handed gradients."""
        return False

    def is_optimizer_op(self, step: Step) -> bool:
        """Say whether a step belongs to an optimizer that only computes an update, which the code must apply."""
        return False

    def is_thrown_away(self, new_weight: Value, record: PassRecord) -> bool:
        """Say whether the source shows that nothing after the code could get at a pass's new weight."""
        return False

    def release_graph(self, records: Sequence[PassRecord]) -> None:  # noqa: B027
        """Let go of the code's own autograd graph, after taking gradviz's pass on it. Called outside `reading`."""

    # Building the trace

    @abstractmethod
    def empty_trace(self) -> Trace:
        """Start a trace with the framework's name and its spelling of the advice."""

    def shown_steps(self, records: Sequence[PassRecord]) -> list[Step]:
        """Pick the steps that become the trace's nodes."""
        return forward_steps(self.log, records)

    @abstractmethod
    def measures(self, trace: Trace) -> Measures:
        """Give the functions that read this framework's tensors and ops for the trace."""

    def complete_nodes(self, trace: Trace, steps: Sequence[Step], records: Sequence[PassRecord]) -> None:  # noqa: B027
        """Add what only the framework knows of the nodes, such as the inputs to which an op passes no gradient."""

    @abstractmethod
    def differentiator(self, edits: Edits, as_run: bool) -> Differentiator:
        """Prepare to take the passes under these edits. With `as_run`, what was seen of the code's own still holds."""

    def gauge(self) -> Gauge | None:
        """Give the functions that read weights, to measure how updates moved them. None if they cannot be read."""
        return None

    def failure(self, trace: Trace) -> Failure | None:
        """Find the exception that ended the code, else the first one of a derivative."""
        failure = first_failure(self.error, self.log, trace, self.run.stacks, self.is_about_missing_gradients)
        return failure if failure is None or self.error is None else self.explained(failure)

    def is_about_missing_gradients(self, error: BaseException) -> bool:
        """Say whether the framework raised this only because a gradient was None, so that the cut is the news."""
        return False

    def explained(self, failure: Failure) -> Failure:
        """Add the cause and the advice that are known for this kind of exception."""
        return failure

    @abstractmethod
    def verify(self, trace: Trace, steps: Sequence[Step]) -> None:
        """Hand a `Probe` of each op to `verify.verify`. Called only for `verify=True`."""

    def compare_compiled(self, trace: Trace, records: Sequence[PassRecord]) -> None:  # noqa: B027
        """Run each compiled call as written, and have `compiled.judge` compare it. Called outside `reading`."""

    # Who depends on whom

    def pull(self, step: Step, slots: Sequence[int], arriving: Sequence[Any]) -> Sequence[Any]:
        """Take one step's derivative, for these inputs alone, at the recorded values. Called inside `replaying`.

        A gradient is of the type that `seed_from` gives, or None. Raise if the step cannot be differentiated again.
        """
        raise NotImplementedError

    def leave_device(self) -> None:  # noqa: B027
        """Give up the device memory that was held only to finish the trace, so that training has its room again."""

    # Toggles

    def has_compiled_calls(self) -> bool:
        """Say whether the run had calls that a toggle does not compare with their compiled form again."""
        return False

    def limits_of(self, toggles: Toggles, steps: Sequence[Step], records: Sequence[PassRecord]) -> list[str]:
        """Give sentences on what a rerun under these toggles cannot show. Raise if it cannot be done at all."""
        return []

    def needs_code(self, trace: Trace) -> bool:
        """Say whether differentiating the recorded values again could miss an effect of a toggle."""
        return has_later_effects(trace)

    def needs_other_workers(self) -> bool:
        """Say whether the code would wait for other processes if this one ran it again."""
        return False

    def rerecorder(self, edits: Edits) -> Callable[[Run], Recorder] | None:
        """Give what records the code once more, with the edits, from the state that this run began with.

        None if the code cannot be run with edits.
        """
        return None

    def replaying(self) -> AbstractContextManager[object]:
        """Give the context in which a toggle differentiates the recorded values. It must leave no mark."""
        return self.reading()

    def toggled_failure(self, first: Trace, toggled: Trace) -> Failure | None:
        """Find the exception that the code would raise under the toggles, given the `first` trace without them."""
        return failure_after_toggles(first, toggled)

    def close(self) -> None:
        """Free the tensors."""
        self.log.free()
        self.result = self.error = None


class Differentiator(ABC):
    """Takes a run's backward passes under one set of edits, always by the framework's own derivatives."""

    @abstractmethod
    def gradients(self, record: PassRecord, others: Sequence[Holder]) -> Gradients:
        """Find what arrives at each value and leaves each step. `others` are the parameters that no pass asks for."""

    def look_closer(  # noqa: B027
        self, record: PassRecord, seen: Gradients, others: Sequence[Holder], at_cuts: bool
    ) -> None:
        """Add to `seen` what autodiff skips: the gradients of the `others` and, with `at_cuts`, what reaches a cut."""

    def settle(self, record: PassRecord, seen: Gradients) -> None:  # noqa: B027
        """Make the last corrections to `seen`, such as crediting each version of a source with its gradient."""

    def unwatched(self, record: PassRecord, seen: Gradients) -> list[Holder]:
        """List the sources that got nothing because the framework never followed them."""
        return []

    def complete_pass(  # noqa: B027
        self, trace: Trace, backward: BackwardPass, record: PassRecord, seen: Gradients
    ) -> None:
        """Add what only the framework knows of a pass that is now in the trace, such as the advice on its failures."""


class Watching(Protocol):
    """A backend's package `watching`."""

    def refuse(self, target: object, wrt: object) -> None:
        """Raise for misuse, before the first step, if either is this framework's and cannot be watched."""

    def make_guard(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> Guard:
        """Make the guard for one watcher. `names` are those that the step can see. `wrt` may be another framework's."""


class WatchingKeras(Watching, Protocol):
    """What that package adds, if Keras runs on the framework."""

    def batches_per_call(self, model: Any) -> int:
        """Say how many batches `fit` expects each call of its training function to take."""

    def on_batches(self, train_function: Callable[[Any], Any], model: Any) -> Callable[[Any], Any]:
        """Turn the function that `fit` feeds with an iterable into one that trains on the batch that it is given.

        If that function is itself returned, it takes one step, and the guard keeps the batch that it fetches.
        """


class Guard(Protocol):
    """Light hooks around each watched step, which tell whether it went bad and can undo it."""

    def around(self, call: StepCall, reading: Reading) -> AbstractContextManager[None]:
        """Keep what `undo` needs, let the step run at full speed inside the block, and fill in the reading.

        Until a gradient is taken, and between loops, the guards of all imported frameworks are nested.
        """

    def undo(self, call: StepCall) -> None:
        """Put back all state and random streams from before the step, and any argument that it donated."""

    def accept(self) -> None:
        """Let go of what was kept for `undo`, since the step was good."""

    def team(self) -> Team | None:
        """Give the other processes that ran the last step too, if there are any and they can still be reached."""


class Team(Protocol):
    """The processes that train one model together. Each makes the same calls in the same order."""

    @property
    def rank(self) -> int:
        """This process's number."""

    def gather(self, numbers: Array) -> Array:
        """Collect every worker's int32 vector, all of one length, as the rows of a matrix."""
