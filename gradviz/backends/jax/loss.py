"""Telling whether what the code returned is a loss for gradviz to differentiate. JAX has no variables to tell by."""

from __future__ import annotations

import jax
import numpy as np

from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.log_types import JaxPass, JaxValue
from gradviz.backends.jax.measure import is_array, shape_of
from gradviz.backends.jax.trees import Leaves
from gradviz.record.log import ancestry
from gradviz.record.passes import exit_behind, pick_loss
from gradviz.trace.source import NO_STACK


class ReturnedValue:
    """What the code returned."""

    def __init__(self, capture: Capture, result: object, jacobians: list[JaxPass], wrote_variables: bool) -> None:
        self._capture = capture
        self.result = result
        self._jacobians = jacobians
        self._wrote_variables = wrote_variables
        self.value = _value_of_loss(capture, pick_loss(result))

    def may_be_a_jacobian(self, returned: JaxValue, wrt: Leaves | None) -> bool:
        """Say whether the value has several elements, and `wrt` does not ask for another gradient of it."""
        named = (self._capture.values.get(id(leaf)) for _, leaf in wrt or ())
        return returned.live.size != 1 and (wrt is None or not self._capture.lineage.versions.keys().isdisjoint(named))

    def is_a_loss(self, returned: JaxValue, leaves: Leaves) -> bool:
        """Say whether gradviz should differentiate the returned value, though the code may have taken gradients too."""
        capture = self._capture
        passes = capture.log.passes
        if not passes:
            shape = shape_of(returned.live)
            endings = {shape[axis:] for axis in range(len(shape))}  # a `vmap` adds leading axes
            looks_like_weights = any(shape_of(leaf) in endings for _, leaf in leaves)
            return not (capture.has_unseen_gradients and looks_like_weights)
        if passes == self._jacobians:
            return False
        parameters = {value for _, leaf in leaves if (value := capture.values.get(id(leaf))) is not None}
        gradients = {value for record in passes for value in record.results if value is not None}
        beside = set(ancestry([returned], set(gradients)))  # all that it is made of, other than through a gradient
        uses_gradients = returned in gradients or any(not gradients.isdisjoint(value.step.inputs) for value in beside)
        is_root = any(returned in record.roots for record in passes)
        lineage = capture.lineage
        if parameters.isdisjoint(lineage.versions):  # the passes are by something else, as for forces or a penalty
            is_of_a_pass = is_root or returned in gradients
            if lineage.is_updated(returned) or (is_of_a_pass and capture.run.options.wrt is None):
                return False
            if not uses_gradients:
                return not capture.log.updates and not parameters.isdisjoint(ancestry([returned]))
            # A derivative that is zero everywhere may have no history, so what its function read counts too.
            roots = [root for record in passes for root in record.roots]
            return not parameters.isdisjoint(ancestry([returned, *roots]))
        handed_back = (capture.values.get(id(leaf)) for leaf in jax.tree_util.tree_leaves(self.result))
        trains = any(map(lineage.is_updated, [*handed_back, *parameters])) or self._wrote_variables
        # An inner loop feeds its gradients, with the weights, to a new loss. A gradient's norm has gradients alone.
        trains_others = not (parameters - lineage.versions.keys()).isdisjoint(ancestry([returned]))
        uses_weights = trains_others or not parameters.isdisjoint(beside)
        return uses_gradients and uses_weights and returned.live.size == 1 and not (trains or is_root)


def _value_of_loss(capture: Capture, loss: object) -> JaxValue | None:
    if (left := exit_behind(loss, capture.log)) is not None:
        return capture.value_of(np.asarray(loss), left)
    return capture.value_of(loss, NO_STACK) if is_array(loss) else None
