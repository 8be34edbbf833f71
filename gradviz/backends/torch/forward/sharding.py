"""FSDP2 and DTensor under a check. No worker can run such a model alone, so all check it together.

The log holds plain tensors only. FSDP's gathered copy of a weight counts as a version of the user's parameter, so its
ops can be run again by one worker. Of a DTensor the log has this worker's share, so its ops cannot.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from gradviz.backends.torch import internals, shard_internals
from gradviz.backends.torch.backward.observer import edges_of
from gradviz.backends.torch.forward.calls import Call, Slot, tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.forward.lockstep import Lockstep, NeedsWorkers
from gradviz.backends.torch.forward.memory import Edit
from gradviz.backends.torch.forward.modules import named_parameters
from gradviz.backends.torch.log_types import TorchHolder, TorchPass, TorchStep, TorchValue
from gradviz.backends.torch.shard_internals import DTENSOR, FSDP, find, is_dtensor, local_part
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.failures import at_line
from gradviz.record.workers import OtherWorkerError
from gradviz.trace.roles import Role

_OWN_BATCH = "Under FSDP the gradients are those of this worker's batch, before they are averaged over the workers."
_SHARES = (
    "The shapes and numbers of a DTensor are this worker's share, except for a parameter's shape and gradient. Its "
    "ops are not run again, so whether examples or positions mix through them was not checked."
)
_NO_MOVEMENT = "How far the updates move a sharded model's weights was not measured."
_STOPPED = "The run was stopped after the NaN or Inf gradient, which had reached the other workers."


class Sharding:
    """The hooks on FSDP, on DTensor's conversions and on collectives. They do nothing until the code uses one."""

    def __init__(self, capture: Capture) -> None:
        self.is_in_use = False
        self._capture = capture
        self._values = capture.values
        self._lockstep = Lockstep(self._on_collective, self._on_parting)
        self._thread = threading.get_ident()
        self._met: set[tuple[int, type]] = set()  # each module's id, and its class, which `fully_shard` changes
        self._groups: set[Any] = set()  # FSDP's
        self._copies: dict[TorchHolder, Tensor] = {}  # FSDP's gathered ones
        self._epochs: dict[TorchHolder, int] = {}  # of each shard's memory, when it was last gathered
        self._is_in_plumbing = False
        self._has_received_bad = False  # a forward op that is still running
        self._bad_worker: int | None = None  # one whose NaN or Inf has come into this worker's gradients
        self._has_bad_gradient = False
        capture.values.on_subclass = self._note_value

    def install(self) -> None:
        """Put the patches on. They outlast the others, since gradviz's own pass gathers and reduces too."""
        if torch.distributed.is_available():
            patches = self._capture.run.rehearsal.afterwards.enter_context(Patches())
            patches.callback(register_module_forward_pre_hook(self._meet).remove)
            self._lockstep.install(patches)
            for package in (DTENSOR, FSDP):
                patches.enter_context(once_imported(package, partial(self._patch, patches, package)))

    def end(self) -> None:
        """Part from the other workers, and take the log's values out of FSDP's memory."""
        self._lockstep.end()
        memories = self._capture.state.memories
        for copy in self._copies.values():  # FSDP will free them
            memories.before_unseen_writes(memories.of(copy))
        self._copies, self._groups = {}, set()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Refuse collectives after the run, such as those of a custom Function or a hook that is run again."""
        with Patches() as patches:
            if self.is_in_use:
                self._lockstep.install(patches)
            yield

    def allows_compiled_calls(self) -> bool:
        """Say whether compiled calls may run as written, which no worker can do alone."""
        if self.is_in_use:
            self._capture.run.note_unchecked("A sharded model's compiled code is run op by op only.")
        return not self.is_in_use

    def receivers(self, holder: TorchHolder) -> list[Tensor]:
        """List the leaves into which a pass accumulates a parameter's gradient."""
        copy = self._copies.get(holder)
        return [holder.live] if copy is None or not copy.requires_grad else [holder.live, copy]

    def seedable(self, root: Any) -> Any:
        """Give the root of gradviz's own pass in a form that takes a plain seed, which has the shape of its share."""
        with self._plumbing(), torch.enable_grad():
            return root.to_local() if is_dtensor(root) and root.ndim else root

    def whole(self, gradient: Any) -> Any:
        """Gather a parameter's gradient, inside its pass. A share may be empty, all zero or one term of a sum.

        The share stays if another worker has left the pass, or brings a NaN whose origin only that worker can show.
        """
        if not is_dtensor(gradient):
            return gradient
        self._lockstep.join(gradient.device_mesh)
        with self._plumbing(), torch.no_grad():
            try:
                whole = local_part(gradient.full_tensor())
            except OtherWorkerError:
                return local_part(gradient)
        return whole if self._bad_worker is None else local_part(gradient)

    @contextmanager
    def reducing(self, record: TorchPass) -> Iterator[None]:
        """Raise after a pass in which only another worker's gradient was NaN or Inf, or the update would be blamed."""
        yield
        worker, self._bad_worker = self._bad_worker, None
        if not self.is_in_use or self._capture.log.scaled_losses:  # a scaler skips such a step
            return
        self._has_bad_gradient |= any(stats and not stats.is_finite for stats in record.gradients.of_sources.values())
        if worker is not None and not self._has_bad_gradient:
            raise OtherWorkerError(
                f"Worker {worker} has a NaN or Inf gradient, which reaches this one: see its report."
            )

    def _patch(self, patches: Patches, package: str) -> None:
        """Patch a package that is now imported. A missing name is refused only once the code turns out to need it."""
        hooks: dict[str, Any] = {
            f"{path}.apply": partial(self._convert, op)
            for op, (home, path) in shard_internals.CONVERSIONS.items()
            if home == package
        }
        if package == FSDP:
            hooks |= dict.fromkeys(shard_internals.PLUMBING, self._run_plumbing)
            hooks |= {shard_internals.GATHER: self._gather, shard_internals.RESHARD: self._reshard}
            # The log and the views in it read the gathered weights later, and reading a freed storage would crash.
            hooks[shard_internals.FREE] = lambda original, member: None
        for path, hook in hooks.items():
            if find(package, path) is not None:
                owner, _, name = path.rpartition(".")
                patches.wrap(find(package, owner), name, hook)

    def _begin(self, note: str) -> None:
        """Note that the run is sharded, and what its report therefore shows."""
        if not self.is_in_use:
            shard_internals.require()
            self.is_in_use = True
        self._capture.run.note_unchecked(note)
        self._capture.run.note_unchecked(_NO_MOVEMENT)

    def _meet(self, module: Any, args: object) -> None:
        """Prepare for a module that is about to run, before FSDP's own hook does anything."""
        if (id(module), type(module)) in self._met or threading.get_ident() != self._thread:
            return
        with internals.unseen():
            modules = [each for each in module.modules() if (id(each), type(each)) not in self._met]
            self._met.update((id(each), type(each)) for each in modules)
            shard_internals.refuse_first_fsdp(modules)
            if states := shard_internals.fsdp_states(modules):
                shard_internals.require()
                shard_internals.note_copies(modules)
                for _, parameter in named_parameters(module):  # so that they are listed in the model's order
                    self._values.holder_of(parameter)
            for state in states:
                self._capture.state.keep(shard_internals.fsdp_state, state)
                for group in shard_internals.groups_of(state):
                    self._note_copies(group)
            for mesh in dict.fromkeys(each.device_mesh for each in module.parameters() if is_dtensor(each)):
                self._lockstep.join(mesh)

    @contextmanager
    def _plumbing(self) -> Iterator[None]:
        """Give a context for moving weights and gradients about, in which nothing is recorded."""
        outer, self._is_in_plumbing = self._is_in_plumbing, True
        try:
            with self._capture.quietly(), internals.unseen():
                yield
        finally:
            self._is_in_plumbing = outer

    def _run_plumbing(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._plumbing():
            return original(*args, **kwargs)

    def _gather(self, original: Any, group: Any) -> None:
        """Let FSDP fill a group's copies. One becomes a new version of its parameter only if the shard has changed."""
        memories = self._capture.state.memories
        with self._plumbing():
            for shard, copy in shard_internals.copies_in(group):
                memory, holder = memories.of(shard), self._values.holder_of(shard)
                if self._epochs.get(holder, 0) != memory.epoch:
                    memories.before_write(copy, Edit("fully_shard", memory.stack))
            original(group)
            for shard, _ in self._note_copies(group):
                self._epochs[self._values.holder_of(shard)] = memories.of(shard).epoch

    def _reshard(self, original: Any, group: Any) -> None:
        self._run_plumbing(original, group)
        self._note_copies(group)

    def _note_copies(self, group: Any) -> list[tuple[Tensor, Tensor]]:
        """Make a group's copies stand for their parameters, and return the pairs."""
        if group not in self._groups:
            self._groups.add(group)
            self._begin(_OWN_BATCH)
            for mesh in shard_internals.meshes_of(group):
                self._lockstep.join(mesh)
        pairs = shard_internals.copies_in(group)
        for shard, copy in pairs:
            holder = self._values.holders[id(copy)] = self._values.holder_of(shard)
            self._copies[holder] = copy
        return pairs

    def _convert(self, op: str, original: Any, /, *args: Any) -> Any:
        """Run one of the Functions that only hand tensors on, and record a step for each tensor."""
        capture, values = self._capture, self._values
        if (stack := capture.here()) is None:
            return original(*args)
        with capture.quietly(), internals.unseen():
            region = capture.regions.current
            tensors = [item for item in args if isinstance(item, Tensor)]
            inputs = [values.of(tensor, stack, region is None) for tensor in tensors]
            first_node = internals.next_node_number()
            result = original(*args)
            for tensor, value, output in zip(tensors, inputs, tensors_in(result), strict=True):
                step = values.add(op, Role.MOVE, [value], stack)
                step.call = Call(torch.clone, [Slot(0)], {})
                if is_dtensor(tensor):
                    _forbid_repeating(step)
                outputs = [(values.produce(step, output), output)]
                if not torch.is_grad_enabled():
                    capture.note_tracking(step, region)
                elif tensor.requires_grad:
                    capture.observer.attach(step, edges_of([(0, tensor)]), outputs, first_node)
        return result

    def _note_value(self, value: TorchValue, tensor: Tensor) -> None:
        """Give a value that is a DTensor, or a collective's result, this worker's elements."""
        with internals.unseen():
            if (local := local_part(tensor)) is not tensor:
                value.live.data = local.detach()
        if is_dtensor(tensor) and value.step.inputs:
            self._begin(_SHARES)
            _forbid_repeating(value.step)
            if self._has_received_bad:
                self._has_received_bad = False
                value.step.role = Role.EXCHANGE

    def _on_collective(self, bad_worker: int | None) -> None:
        """Note which step needs the other workers, and whether one of them hands it a NaN or Inf."""
        running = self._capture.observer.running if internals.running_node() is not None else None
        if self._is_in_plumbing:
            self._bad_worker = bad_worker if self._bad_worker is None else self._bad_worker
        elif running is None:
            self._has_received_bad = bad_worker is not None
        else:
            _forbid_repeating(running[0])
            if bad_worker is not None:
                running[0].role = Role.EXCHANGE

    def _on_parting(self, sentence: str) -> NoReturn:
        """End the code, which is about to wait for a worker that will not come."""
        if self._has_bad_gradient:  # the others have left because of this worker
            self._capture.run.halt(_STOPPED)
        raise OtherWorkerError(sentence)


def _forbid_repeating(step: TorchStep) -> None:
    """Make a step refuse to run again, and keep the rest of its call, which the trace reads."""
    if step.call is not None and step.call.function is not None:
        step.call = replace(step.call, function=NeedsWorkers(f"`{step.op}`{at_line(step.stack)}"))
