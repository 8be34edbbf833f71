"""The rules, one family of findings per file. A rule decides a finding's kind, severity, op and parameters.

It decides from the trace alone: from roles, values and gradients, and never from a message or from the user's names.
If it needs a framework's word, the trace lacks a fact, which belongs in `Conventions`. Its text comes from the file of
the same name in `advice/`. To add a rule, write `findings(case)` in a new file and list it here.

A file that is not listed here only serves the rules.
"""

from gradviz.diagnose.rules import (
    broadcast,
    disagreements,
    exceptions,
    freezes,
    gradient_size,
    leaks,
    loss_input,
    loss_terms,
    matrices,
    no_gradient,
    nonfinite,
    not_trained,
    notes,
    out_of_memory,
    spread,
    stale_gradient,
    standstill,
    step_size,
    truncation,
)

# Each rule sees the findings of those before it, and leaves out what they explain.
RULES = (
    out_of_memory.findings,
    no_gradient.findings,  # with those of `unused`
    nonfinite.findings,
    exceptions.findings,
    disagreements.findings,
    truncation.findings,
    loss_terms.findings,
    spread.findings,
    gradient_size.findings,
    matrices.findings,
    broadcast.findings,
    loss_input.findings,
    freezes.findings,
    leaks.findings,
    stale_gradient.findings,
    step_size.findings,
    not_trained.findings,
    standstill.findings,
    notes.findings,
)
