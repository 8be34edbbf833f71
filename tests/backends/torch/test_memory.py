"""A long run lets its tensors go, and loses no finding by that."""

import sys

import numpy as np
import pytest
import torch
from support.cases import Case, alarms, cases_of
from support.lean import Census, turn_lean
from support.on_torch import assert_norms, data, ids_of, only_alarm, plain_gradients, run_script, small_model, weights
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gradviz
from gradviz.record.keeping import keeper

X = data(16, 4)
IN_FLIGHT = 3  # tensors that a check may hold beyond the plain run's: an op's last result, and a block looked into
either_checkpoint = pytest.mark.parametrize("is_reentrant", [False, True])


@pytest.fixture(autouse=True)
def _lean(monkeypatch):
    turn_lean(monkeypatch)


def counted_model(census):
    model = small_model()
    model[1].register_forward_hook(lambda module, inputs, output: census(output))
    return model, torch.optim.Adam(model.parameters())


def assert_follows_the_plain_run(census, run):
    plain, _ = census.peak_of(run)
    checked, report = census.peak_of(lambda: gradviz.check(run))
    assert 0 < checked <= plain + IN_FLIGHT and census.alive() <= IN_FLIGHT
    assert report.ok and not report.unchecked, str(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_evaluation_is_not_kept(mode):
    model, optimizer = counted_model(census := Census())

    def run():
        with mode():
            for _ in range(20):
                model(X).mean().item()
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()

    assert_follows_the_plain_run(census, run)


def test_micro_batches_are_not_kept():
    model, optimizer = counted_model(census := Census())

    def run():
        for _ in range(20):
            (model(X).square().mean() / 20).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert_follows_the_plain_run(census, run)


def test_the_calls_of_a_closure_are_not_kept():
    model, _ = counted_model(census := Census())
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, tolerance_grad=0, tolerance_change=0, max_iter=10)

    def closure():
        optimizer.zero_grad()
        loss = (model(X) - X[:, :1]).square().mean()
        loss.backward()
        return loss

    assert_follows_the_plain_run(census, lambda: optimizer.step(closure))


@either_checkpoint
def test_checkpointed_blocks_are_not_kept(is_reentrant):
    census, first, w = Census(), weights(4, 4, seed=2), weights(4, 4)

    def run():
        first.grad = w.grad = None
        h = X @ first
        for _ in range(12):
            h = h + 0.1 * checkpoint(lambda h: census((h @ w).tanh()) @ w, h, use_reentrant=is_reentrant)
        h.square().mean().backward()

    assert_follows_the_plain_run(census, run)


@pytest.mark.parametrize("source", ["loader", "numpy"])
def test_old_batches_are_not_kept(monkeypatch, source):
    monkeypatch.setattr(keeper, "WAITING", 0)
    census, model = Census(), small_model()
    loader = DataLoader(TensorDataset(data(16 * 30, 4)), 16)

    def run():
        made = ([torch.from_numpy(np.ones((16, 4), np.float32))] for _ in range(30))
        with torch.no_grad():
            for (batch,) in loader if source == "loader" else made:
                model(census(batch))
        return model(X).square().mean()

    peak, report = census.peak_of(lambda: gradviz.check(run))
    assert 0 < peak <= 8 and report.ok


def test_an_array_that_the_run_wrote_through_a_passing_tensor_is_put_back():
    array, model = np.ones((16, 4), np.float32), small_model()

    def loss():
        torch.from_numpy(array).mul_(2)
        return model(X).square().mean()

    gradviz.check(loss)
    assert (array == 1).all()


def test_a_run_within_the_budget_keeps_its_tensors_and_toggles_without_running(monkeypatch):
    monkeypatch.undo()
    model, _ = counted_model(census := Census())
    report = gradviz.check(lambda: model(data(2000, 4)).square().mean())
    report.rerun(stop=ids_of(report, "tanh"))
    assert census.alive() == census.peak == 1


def accumulate(loss_of, parameters, count=45):
    optimizer = torch.optim.SGD(parameters, 0.01)

    def run():
        for number in range(count):
            loss_of(number).backward()
        optimizer.step()

    return run


@pytest.mark.parametrize("is_reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("bad", "kind", "evidence"), [(-1.0, "nonfinite_forward", "negative"), (0.0, "nonfinite_backward", "0")]
)
def test_a_nan_in_the_40th_micro_batch_is_located_as_if_all_were_kept(monkeypatch, is_reentrant, bad, kind, evidence):
    monkeypatch.setattr(keeper, "WAITING", 0)
    w, v = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    batches = torch.ones(45, 16, 4)
    batches[39, 5, 2] = bad

    def block(h):
        return (h * v).sqrt() + 1

    def loss_of(number):
        h = batches[number] * w
        return (block(h) if is_reentrant is None else checkpoint(block, h, use_reentrant=is_reentrant)).mean()

    run = accumulate(loss_of, [w, v])
    found = alarms(gradviz.check(run))[0]
    assert found.kind == kind and "sqrt" in found.source.code
    assert evidence in found.message and "[5, 2]" in found.message
    monkeypatch.undo()
    kept = alarms(gradviz.check(run))[0]
    assert found == kept


@pytest.mark.parametrize("is_reentrant", [None, False, True])
@pytest.mark.parametrize(("fault", "kind"), [(torch.detach, "stop_gradient"), (torch.round, "zero_gradient")])
def test_a_fault_in_passes_that_were_let_go_is_blamed_on_its_line(monkeypatch, is_reentrant, fault, kind):
    monkeypatch.setattr(keeper, "WAITING", 0)
    first, inner, last = weights(4, 4), weights(4, 4, seed=2), weights(4, 1, seed=3)

    def block(h):
        branch = fault(3 * h @ inner)
        return (h + branch).tanh()

    def loss_of(number):
        h = data(16, 4, seed=number) @ first
        h = block(h) if is_reentrant is None else checkpoint(block, h, use_reentrant=is_reentrant)
        return (h @ last).square().mean()

    parameters = {"first": first, "inner": inner, "last": last}
    report = gradviz.check(accumulate(loss_of, parameters.values(), 12), wrt=parameters)
    assert only_alarm(report, kind, "fault(").parameters == ("inner",)


@either_checkpoint
def test_a_weight_that_blocks_share_has_its_whole_gradient(is_reentrant):
    w = weights(4, 4)

    def loss():
        h = X @ w
        for _ in range(3):
            h = checkpoint(lambda h: (h @ w).tanh(), h, use_reentrant=is_reentrant)
        return h.square().mean()

    assert_norms(gradviz.check(loss), plain_gradients(loss, {"w": w}))


def test_a_toggle_gives_what_edited_code_gives():
    first, inner = weights(4, 4), weights(4, 4, seed=2)

    def loss(cut):
        torch.manual_seed(0)
        h = functional.dropout(X @ first, 0.5)
        return (h + cut((h @ inner).relu_())).square().mean()

    parameters = {"first": first, "inner": inner}
    report = gradviz.check(loss, torch.detach)
    assert_norms(report.rerun(release=ids_of(report, "detach")), plain_gradients(lambda: loss(torch.clone), parameters))
    report = gradviz.check(loss, torch.clone)
    with torch.no_grad():
        stopped = report.rerun(stop=ids_of(report, "clone"))
    assert_norms(stopped, plain_gradients(lambda: loss(torch.detach), parameters))
    assert not stopped.unchecked


def test_moves_are_those_of_a_run_that_keeps_everything(monkeypatch):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        for number in range(12):
            model(data(16, 4, seed=number)).square().mean().backward()
            if number % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

    lean = gradviz.check(run, steps=3)._trace
    monkeypatch.undo()
    kept = gradviz.check(run, steps=3)._trace
    assert [each.moves for each in lean.passes] == [each.moves for each in kept.passes]
    assert lean.changes == kept.changes and lean.passes[7].moves["0.weight"].slope_after is not None


def test_what_could_not_be_looked_at_again_is_listed(monkeypatch):
    monkeypatch.setattr(keeper, "WAITING", 0)
    first, last = weights(4, 4), weights(4, 1)

    def loss():
        return (sum(data(16, 4, seed=seed) for seed in range(12)) * (X @ first).detach() @ last).mean()

    report = gradviz.check(loss)
    only_alarm(report, "stop_gradient", "detach")
    assert any("let go to save memory" in sentence for sentence in report.unchecked)
    released = report.rerun(release=ids_of(report, "detach"))
    assert released.parameters["first"].state == "flowing" and not released.unchecked


def test_data_that_waited_through_a_long_evaluation_still_serve_the_pass(monkeypatch):
    monkeypatch.setattr(keeper, "WAITING", 0)
    model, target = small_model(), data(16, 1, seed=1)

    def loss_of(x):
        h = model[:2](x)
        return functional.mse_loss(model[2](h.t().reshape(16, 6)), target)

    def run():
        with torch.no_grad():
            loss_of(X)
            for seed in range(20):
                loss_of(data(16, 4, seed=seed))
        loss_of(X).backward()

    report = gradviz.check(run)
    monkeypatch.undo()
    assert report.findings == gradviz.check(run).findings and not report.ok and not report.unchecked


def test_letting_go_of_everything_frees_what_was_counted(monkeypatch):
    monkeypatch.undo()
    model, _ = counted_model(census := Census())
    report = gradviz.check(model, data(2000, 4))
    kept = report._tensors.recording._finished.answers.keeper
    held = kept.held_bytes
    assert held >= 2000 * 4 * (4 + 6 + 6) and census.alive() == 1
    assert kept.let_go_of_everything() == held and kept.held_bytes == census.alive() == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is about the allocator of glibc")
def test_the_process_does_not_grow_by_the_holes_that_tensors_leave(tmp_path):
    code = """
        import resource, torch, gradviz
        from torch import nn
        model, x = nn.Sequential(nn.Linear(4, 256), nn.LayerNorm(256), nn.ReLU(), nn.Tanh()), torch.randn(2048, 4)

        def peak_after(batches):
            def run():
                with torch.no_grad():
                    for _ in range(batches):
                        model(x).mean().item()
                return model(x).square().mean()

            gradviz.check(run).close()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

        few = peak_after(20)
        assert peak_after(200) - few < 100  # MB, of the 1,440 that the further batches compute
    """
    run_script(tmp_path, code)


def test_a_weight_that_wraps_other_tensors_is_left_as_it_is():
    model, inner = small_model(), data(4, 1)
    frozen = nn.Parameter(TwoTensor(inner.clone(), inner.clone()), requires_grad=False)

    def loss():
        return (model(X) + (X @ frozen).a).square().mean()

    report = gradviz.check(loss)
    assert report.ok and torch.equal(frozen.a, inner), str(report)
    assert_norms(report, plain_gradients(loss, model))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(*case.values, id=case.id, marks=[pytest.mark.slow] if number % 5 else [])
        for number, case in enumerate(cases_of("torch"))
    ],
)
def test_case_when_lean(path, tmp_path):
    Case(path, tmp_path).assert_passes()
