"""Nearly singular matrices that enter a determinant, an inverse, a solve or a Cholesky factorisation."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradviz.diagnose import words
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.flow import Flow
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.trace.model import BackwardPass, Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import SINGULAR_ERROR, epsilon_of

_LOOK_BACK = 4


def _origin(trace: Trace, node: Node) -> tuple[str | None, str]:
    """The parameter that the matrix is, if it is one, and the coarsest dtype that it has been stored in."""
    tensor = trace.tensors[node.inputs[0]]
    dtype = tensor.dtype
    while tensor.parameter is None:
        producer = trace.nodes[tensor.producer]
        if producer.role not in (Role.READ, Role.CAST, Role.MOVE) or not producer.inputs:
            break
        tensor = trace.tensors[producer.inputs[0]]
        dtype = max(dtype, tensor.dtype, key=epsilon_of)
    return tensor.parameter, dtype


def _is_ill(trace: Trace, node: Node) -> bool:
    return node.condition is not None and node.condition * epsilon_of(_origin(trace, node)[1]) > SINGULAR_ERROR


def describe_matrix(case: Case, node: Node) -> tuple[str, str]:
    name, dtype = _origin(case.trace, node)
    assert node.condition is not None
    subject = f"The matrix `{name}`" if name else "The matrix"
    state = "is singular"
    if math.isfinite(node.condition) and node.condition < 1e15:
        state = f"has condition number {words.number(node.condition)}, so in {dtype} it is as good as singular"
    elif math.isfinite(node.condition):
        state = f"is singular (condition number {words.number(node.condition)})"
    jitter = f"`m + 1e-3 * {case.spell('identity_matrix', 'n')}`"
    fix = f"Add jitter to the diagonal: {jitter}."
    if name:
        fix = (
            "Parameterise it so that it cannot lose rank: as an orthogonal matrix, or by its LU factors with a "
            f"positive diagonal. Or add jitter: {jitter}."
        )
    return f"{subject}, which enters {words.op_name(node)}, {state}.", fix


def singular_matrix_behind(case: Case, node: Node) -> tuple[str, str] | None:
    """The evidence and the fix, if this op or one just before it took such a matrix. That then needs no finding."""
    for _ in range(_LOOK_BACK):
        if _is_ill(case.trace, node):
            case.covered.add(node.index)
            return describe_matrix(case, node)
        if not node.inputs:
            break
        node = case.trace.producer(node.inputs[0])
    return None


def findings(case: Case) -> Iterator[Finding]:
    trace = case.trace
    ill = [node for node in trace.nodes if node.condition is not None and _is_ill(trace, node)]
    worst_first = sorted(ill, key=lambda node: -(node.condition or 0.0))
    reported = {(site(node), _origin(trace, node)[0]) for node in worst_first if node.index in case.covered}
    for node in worst_first:
        name = _origin(trace, node)[0]
        number = next((n for n in range(len(trace.passes)) if not case.flow(n).feeding.isdisjoint(node.outputs)), None)
        if number is None or (site(node), name) in reported:
            continue
        reported.add((site(node), name))
        evidence, fix = describe_matrix(case, node)
        yield case.finding(
            Kind.ILL_CONDITIONED,
            Severity.WARNING,
            [node],
            [name] if name else parameters_behind(trace, node),
            f"{f'`{name}`' if name else 'A matrix'} is nearly singular",
            f"{evidence} Its result and gradient may be finite and still wrong, and one more step can make it raise.",
            fix,
            number=number,
        )


def parameters_behind(trace: Trace, node: Node) -> set[str]:
    names = Flow(trace, BackwardPass((), None)).parameters_behind(node.inputs)
    return {name for name in names if trace.weights[name].trainable}
