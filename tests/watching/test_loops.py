"""How `--watch` finds the training loop and replays an iteration. The oracle is the same code without a watcher."""

import bdb
import importlib
import signal
import sys
import textwrap
import weakref
from pathlib import Path

import pytest
import torch
from support.small_training import POISONED, assert_stops, set_up, watch
from support.watched import run_plain, run_watched

from gradviz.errors import WrongStateError
from gradviz.record.trying.trial import try_patches
from gradviz.trace.patch import Patch

FORMS = {
    "one line": "for x in data[:20]: step(x)",
    "list comprehension": "[step(x) for x in data[:20]]",
    "dict comprehension": "{i: step(x) for i, x in enumerate(data[:20]) if i >= 0}",
    "generator expression": "list(step(x) for x in data[:20])",
    "map": "list(map(step, data[:20]))",
    "in a header": "rows = iter(data[:20])\nwhile not step(next(rows)) and len(history) < 20: pass",
    "tqdm": "import io, tqdm\nfor x in tqdm.tqdm(data[:20], file=io.StringIO()):\n    step(x)",
    "while": "i = 0\nwhile i < 20:\n    i += 1\n    step(data[i - 1])",
    "while True": "i = 0\nwhile True:\n    step(data[i])\n    i += 1\n    if i == 20: break",
    "continue": "for i in range(40):\n    if i % 2: continue\n    step(data[i // 2])\nelse:\n    done = True",
    "return": """
        def train(i=0):
            while True:
                x: torch.Tensor = data[i]
                step(x)
                if (i := i + 1) == 20:
                    return i
        train()""",
    "global": """
        i = 0
        def fetch(): return data[i - 1]
        def train():
            global i
            for _ in range(20):
                i += 1
                step(fetch())
        train()""",
    "generator": """
        def train():
            for x in data[:20]:
                step(x)
                yield x
        for _ in train(): pass""",
    "method": """
        class Base:
            def fit(self, x): step(x)
        class Trainer(Base):
            __data = data[:20]
            def fit(self):
                for __x in self.__data:
                    super().fit(__x)
        Trainer().fit()""",
    "epochs with validation": """
        def epoch(batches):
            for x in batches:
                step(x)
        for batches in data[:20].split(4):
            epoch(batches)
            with torch.no_grad():
                for x in data[10:15]: loss_of(x)""",
    "a batch that is rebound and taken apart": """
        for batch in [{"x": x + 9} for x in data[:20]]:
            batch = batch.pop("x")
            batch = batch - 9
            step(batch)""",
    "a batch that is edited in place": "for x in data[:20] + 9:\n    x -= 9\n    step(x)",
    "two phases": "for x in data[:8]:\n    step(x)\nfor x in data[8:20]:\n    step(x * 1)",
    "rare passes": "for t in range(100):\n    if t % 5 == 4:\n        step(data[t // 5])",
    "a handled exception": """
        def fail(): raise ValueError
        for x in data[:20]:
            try: fail()
            except ValueError: pass
            step(x)""",
    "a kept exception": """
        errors = []
        def fail(): raise ValueError
        for i, x in enumerate(data[:20]):
            step(x)
            try: i == 3 and fail()
            except ValueError as error: errors.append(error)""",
    "left by an exception": """
        def epoch(batches):
            while True:
                step(next(batches))
        for part in data[:20].split(5):
            try: epoch(iter(torch.utils.data.DataLoader(part, None)))
            except StopIteration: pass""",
    "after a check": """
        import gradviz
        assert not gradviz.check(step, data[0] * 0).ok
        for x in data[:20]: step(x)""",
    "a library's loop": """
        import sched
        clock = sched.scheduler()
        for i in range(20): clock.enterabs(i, 0, step, (data[i],))
        clock.run()""",
}


@pytest.fixture(autouse=True)
def leaves_no_mark():
    def marks():
        tools = [sys.monitoring.get_tool(number) for number in range(6)] if hasattr(sys, "monitoring") else []
        return sys.gettrace(), tools, signal.getsignal(signal.SIGINT), torch.autograd.backward, sys._getframe(1).f_trace

    before = marks()
    yield
    assert marks() == before


@pytest.mark.parametrize("code", FORMS.values(), ids=FORMS)
def test_each_form_of_loop(code):
    assert_stops(code, POISONED)
    watched = watch(code, poisoned=None)
    assert watched.steps == 20
    assert torch.equal(watched.names["model"].weight, run_plain(textwrap.dedent(code), set_up(None))["model"].weight)


ACCUMULATIONS = {
    "inner loop": "for group in data[:40].split(4):\n    for x in group:\n        loss_of(x).backward()\n    update()",
    "remainder": """
        for epoch in data[:40].split(20):
            for i, x in enumerate(epoch):
                loss_of(x).backward()
                if i % 4 == 3: update()""",
    "several losses": """
        for group in data[:40].split(4):
            losses = [loss_of(x) for x in group]
            for loss in losses: loss.backward()
            for each in [optimizer]: update(each)""",
}


@pytest.mark.parametrize("code", ACCUMULATIONS.values(), ids=ACCUMULATIONS)
def test_accumulated_passes_count_as_one_step(code):
    assert_stops(code, 7, poisoned=30)
    assert watch(code, poisoned=None).steps == 10


def test_an_update_of_the_leftovers_does_not_make_the_epoch_a_step():
    code = """
        for epoch in data[:30].split(5):
            for i, x in enumerate(epoch):
                loss_of(x).backward()
                if i % 2: update()
            update()"""
    assert_stops(code, 7)


def test_a_critics_loop_is_part_of_the_step():
    code = """
        for group in data[:40].split(4):
            for x in group[:3]:
                loss_of(x, critic).backward()
                critic_optimizer.step()
            step(group[3])"""
    assert_stops(code, 7, poisoned=30)
    assert_stops(code, 7, poisoned=31)
    assert watch(code, poisoned=None).steps == 10


@pytest.mark.parametrize("is_first", [False, True])
def test_a_long_loop_stays_the_training_loop_beside_a_pass_in_each_epoch(is_first):
    lines = ["    step(epoch[0])" if is_first else "", "    for x in epoch[1:]: step(x)"]
    lines += [] if is_first else ["    step(epoch[0])"]
    assert_stops("\n".join(["for epoch in data[:150].split(50):", *lines]), 120 - (not is_first), poisoned=120)


def test_the_loop_of_an_optimizer_is_no_training_loop():
    lbfgs = """
        optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=4)
        def fit(x):
            def closure():
                optimizer.zero_grad()
                loss = loss_of(x)
                loss.backward()
                return loss
            optimizer.step(closure)
            history.append(model.weight.detach().clone())"""
    assert_stops("for x in data[:15]: fit(x)", POISONED, more=lbfgs)
    assert watch("fit(data[0])", more=lbfgs).steps == 1


def test_a_loop_in_a_gradient_hook_is_no_training_loop():
    hooked = """
        def hook(weight):
            for each in [optimizer]:
                each.step()
        model.weight.register_post_accumulate_grad_hook(hook)"""
    assert_stops("for x in data[:15]: step(x)", POISONED, more=hooked)


@pytest.mark.parametrize(
    "code",
    [
        "for x in data[:20]:\n    try: step(x)\n    except: pass",
        "for batches in data[:20].split(5):\n    try:\n        for x in batches: step(x)\n    except: continue",
        "def train(batches):\n    for x in batches: step(x)\ntry: train(data[:20])\nexcept: pass\ntrain(data[20:30])",
        "try:\n    for x in data[:20]: step(x)\nexcept BaseException: pass\nfor x in data[20:30]: step(x)",
    ],
)
def test_code_that_swallows_the_stop_trains_no_further(code):
    assert len(assert_stops(code, POISONED).names["history"]) == POISONED


def test_clean_ups_run_to_their_end():
    code = """
        import contextlib
        saved = []
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(saved.append, "exit")
                for x in data[:20]:
                    step(x)
        finally:
            for name in "ab":
                saved.append(name)
        saved.append("after")"""
    assert assert_stops(code, POISONED).names["saved"] == ["exit", "a", "b"]


def test_a_backward_pass_that_raises_is_a_bad_step_and_skips_no_clean_up():
    code = """
        try:
            for i, x in enumerate(data[:20]):
                y = model(x).exp()
                if i == 5: y += 1
                y.sum().backward()
                update()
        finally:
            saved = True"""
    watched = watch(code)
    assert (watched.bad_step.step, watched.names["saved"]) == (5, True)
    assert "inplace" in watched.bad_step.report.exception


def test_a_batch_that_is_edited_in_place_is_replayed_as_it_came():
    report = watch(FORMS["a batch that is edited in place"]).bad_step.report
    assert "1 of 12 inputs is exactly 0" in report.findings[0].message


def test_the_users_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        watch("for i, x in enumerate(data):\n    step(x)\n    1 / (i - 5)")


@pytest.mark.parametrize("is_caught", [False, True])
def test_an_interrupt_loses_nothing_and_what_follows_is_watched(is_caught):
    loop = "for x in data:\n    step(x)\n    if len(history) == 5: signal.raise_signal(signal.SIGINT)\n"
    if is_caught:
        then = "except KeyboardInterrupt: pass\nfor x in data[5:20]: step(x)"
        assert_stops(f"import signal\ntry:\n{textwrap.indent(loop, '  ')}{then}", POISONED)
    else:
        names = set_up()
        with pytest.raises(KeyboardInterrupt):
            run_watched("import signal\n" + loop, names)
        assert len(names["history"]) == 5 and torch.equal(names["model"].weight, names["history"][-1])


def test_an_explicit_watcher_in_the_code_keeps_its_own_steps():
    code = "import gradviz\nwatcher = gradviz.watch(step, every=1)\nfor x in data[:20]: watcher(x)"
    healthy = watch(code, poisoned=None)
    assert healthy.steps == 20 and all(len(steps) == 20 for steps, _ in healthy.names["watcher"].history.values())
    assert watch(code).bad_step.step == POISONED


def test_a_functions_variables_outlive_it():
    code = """
        def train():
            seen = 0
            for x in data[:20]:
                seen += 1
                step(x)
        def main(note="kept"):
            train()
        main()"""
    bad_step = assert_stops(code, POISONED).bad_step
    assert (bad_step.variables["seen"], bad_step.variables["note"]) == (POISONED, "kept")
    assert "sys.last_value.variables" in bad_step.__notes__[0]


@pytest.mark.parametrize("is_in_function", [False, True])
def test_no_temporary_outlives_its_variable(is_in_function):
    loop = """
for x in data[:5]:
    features = x * 2
    alive.append(refs[-1]() is not None if refs else False)
    refs.append(weakref.ref(features))
    step(features)"""
    code = f"def train():{textwrap.indent(loop, '  ')}\ntrain()" if is_in_function else loop
    assert run_watched(code, set_up() | {"alive": [], "refs": [], "weakref": weakref}).names["alive"] == [False] * 5


def test_the_bad_steps_tensors_are_freed_before_its_replay():
    more = """
        import queue, weakref
        refs, seen = [], queue.SimpleQueue()  # which a replay does not put back
        def train_on(x):
            features = x * 2
            seen.put(bool(refs) and refs[-1]() is not None)
            refs.append(weakref.ref(features))
            loss_of(features.clone()).backward()
            update()"""
    names = set_up(more=more)
    assert run_watched("for x in data: train_on(x)", names).bad_step.step == POISONED
    assert [names["seen"].get() for _ in range(names["seen"].qsize())] == [False] * (POISONED + 2)


def test_what_the_cell_replaces_is_not_kept_alive():
    names = set_up(more="import weakref\nclass Old: pass\nold = Old()\nref = weakref.ref(old)")
    assert run_watched("old = None\nfor x in data[:3]: step(x)\nleft = ref()", names).names["left"] is None


MODULE = "def train(data, step):\n    for x in data:\n        step(x + 0)\n"


@pytest.mark.parametrize("edited", [MODULE, MODULE.replace("+", "*"), "\n\n" + MODULE, None])
def test_no_other_code_is_replayed_than_ran(edited, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(MODULE)
    names = set_up() | {"train": importlib.import_module(path.stem).train}
    path.unlink() if edited is None else path.write_text(edited)
    bad_step = run_watched("train(data[:20], step)", names).bad_step
    assert bad_step.step == POISONED and torch.equal(names["model"].weight, names["history"][POISONED - 1])
    assert bool(bad_step.report.findings) == (edited == MODULE) != ("was edited" in str(bad_step))


def test_a_debugger_goes_on_stopping_in_the_loop():
    class Debugger(bdb.Bdb):
        stops = 0

        def user_line(self, frame):
            self.stops += frame.f_lineno == 3
            self.set_continue()

    debugger, tracer = Debugger(), sys.gettrace()
    try:
        code = "for x in data[:20]:\n    debugger.set_trace(); step(x); debugger.set_trace()\n    pass"
        watched = run_watched(code, set_up(None) | {"debugger": debugger})
        stops, debugger.stops = debugger.stops, 0
        run_plain(code, set_up(None) | {"debugger": debugger})
    finally:
        sys.settrace(tracer)
    assert (watched.steps, stops) == (20, debugger.stops)


def test_a_trace_function_hears_of_every_line():
    def count_lines(frame, event, argument):
        lines[-1] += event == "line" and frame.f_code.co_name in ("train", "step")
        return count_lines

    lines, tracer = [], sys.gettrace()
    for run in (run_plain, run_watched):
        lines.append(0)
        names = set_up(more="def train():\n    for x in data[:9]:\n        step(x)")
        sys.settrace(count_lines)
        try:
            outcome = run("train()", names)
            assert sys.gettrace() is count_lines
        finally:
            sys.settrace(tracer)
    assert outcome.steps == 9 and lines[0] == lines[1]


INLINE = """
for x in data[:20]:
    features = torch.log(x)  # culprit
    model(features).square().mean().backward()
    update()"""


@pytest.mark.parametrize(
    "code",
    [
        f"import torch{INLINE}",
        f"import torch\ndef train():{textwrap.indent(INLINE, '    ')}\ntrain()",
        FORMS["while"],
        FORMS["map"],
    ],
    ids=["top level", "function", "called", "map"],
)
def test_a_fix_is_tried_on_the_bad_batch_whatever_the_names_hold_by_then(code):
    watched = assert_stops(code, POISONED)
    watched.names.update(x=None, i=None)
    report = watched.bad_step.report
    fixed = report.rerun(fix=report.findings[:1])
    edited = Path(report.findings[0].source.file).read_text()
    assert "clamp" in report.findings[0].patch and "clamp" not in edited
    by_hand = watched.names["model"](watched.names["data"][POISONED].clamp_min(1e-7).log()).square().mean()
    assert fixed.loss == pytest.approx(by_hand.item()) and watched.names["x"] is None


def test_a_fix_before_a_functions_loop_is_refused():
    code = """
        import torch
        def train():
            frozen = model.bias.detach()
            for x in data[:20]:
                (torch.log(x) @ model.weight.T + frozen).sum().backward()
                update()
        train()"""
    report = watch(code).bad_step.report
    file = report.findings[0].source.file
    text = Path(file).read_text()
    with pytest.raises(WrongStateError, match="ran before the loop"):
        try_patches(report._tensors.recording, [Patch(file, text, text.replace(".detach()", ""))])


def test_wrt_may_name_what_the_code_builds():
    code = "head = torch.nn.Linear(1, 1)\nfor x in data[:20]:\n    head(model(x.log())).sum().backward()\n    update()"
    report = watch(code, wrt="{'mine': head}").bad_step.report
    assert set(report.parameters) == {"mine/weight", "mine/bias"}
