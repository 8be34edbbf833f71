"""A check keeps to itself: state, patches, other threads, memory, and reads from the device."""

import gc
import threading
import weakref

import pytest
import torch
from support.on_torch import assert_norms, data, ids_of, only_alarm, plain_gradients, run_script, small_model, weights
from support.witness import Witness
from torch import nn

import gradviz

X = data(8, 4)
OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "foreach": lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3),
}


class Training:
    def __init__(self, make_optimizer):
        torch.manual_seed(0)
        self.model = small_model(nn.BatchNorm1d(6), nn.Dropout(0.3), nn.utils.spectral_norm(nn.Linear(6, 6)))
        self.average = torch.optim.swa_utils.AveragedModel(small_model(nn.BatchNorm1d(6)))
        self.optimizer = make_optimizer(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.loader = torch.utils.data.DataLoader(X, 4, shuffle=True)

    def epoch(self, ending=None):
        for x in self.loader:

            def closure(x=x):
                self.optimizer.zero_grad()
                loss = (self.model(x) - 1).square().mean()
                loss.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
                return loss

            self.optimizer.step(closure)
            self.schedule.step()
            self.model[0].weight.data.clamp_(-0.4, 0.4)
            self.model[0].bias.data = self.model[0].bias.data * 0.9
            self.average.update_parameters(self.model[:3] + self.model[-1:])
            if ending is not None:
                raise ending

    def state(self):
        states = [part.state_dict() for part in (self.model, self.average, self.optimizer, self.schedule)]
        with torch._tensor_str.printoptions(precision=10, threshold=10**6):
            return repr([states, [p.grad for p in self.model.parameters()], torch.get_rng_state()])


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_bit_for_bit(name, warm):
    def states(interlude):
        training = Training(OPTIMIZERS[name])
        if warm:
            training.epoch()
        interlude(training)
        before = training.state()
        training.epoch()
        return before, training.state()

    def check(training):
        report = gradviz.check(training.epoch, verify=True)
        assert report.ok, str(report)
        report.rerun(stop=ids_of(report, "tanh")[:1])

    assert states(check) == states(lambda training: None)


def patched():
    owners = (torch.autograd, torch.no_grad, torch.optim.Optimizer, type(nn.Parameter), torch.amp.GradScaler)
    hooks = [dict(table) for name, table in vars(nn.modules.module).items() if name.startswith("_global") and table]
    return [dict(vars(owner)) for owner in owners], hooks, torch._C._len_torch_function_stack(), torch.is_grad_enabled()


@pytest.mark.parametrize("ending", [ValueError, KeyboardInterrupt])
def test_an_exception_or_interrupt_leaves_no_mark(ending):
    training = Training(torch.optim.Adam)
    before = training.state(), patched()
    try:
        assert gradviz.check(training.epoch, ending).exception.startswith("ValueError")
    except KeyboardInterrupt:
        assert ending is KeyboardInterrupt
    assert (training.state(), patched()) == before


def test_a_graph_from_before_the_check_can_still_be_differentiated():
    model = small_model()
    optimizer, expected = torch.optim.SGD(model.parameters(), 1.0), plain_gradients(lambda: model(X).sum(), model)
    pending = model(X).sum()
    gradviz.check(lambda: (model(X).mean().backward(), optimizer.step()))
    pending.backward()
    assert all(torch.equal(p.grad, expected[name]) for name, p in model.named_parameters())


def test_a_toggle_uses_the_weights_that_the_check_saw():
    model = small_model()
    expected = plain_gradients(lambda: model(X).square().mean(), model)
    report = gradviz.check(lambda: model(X).square().mean())
    for _ in range(2):
        with torch.no_grad():
            model[0].weight.mul_(3)
        assert_norms(report.rerun(), expected)


def test_another_threads_work_is_neither_recorded_nor_undone():
    mine, theirs = weights(3), small_model()
    optimizer, before = torch.optim.SGD(theirs.parameters(), 1.0), theirs[2].bias.item()

    def loss():
        thread = threading.Thread(target=lambda: (theirs(X).mean().backward(), optimizer.step()))
        thread.start()
        thread.join()
        return mine.sum()

    report = gradviz.check(loss)
    assert list(report.parameters) == ["mine"] and len(report.nodes) == 2
    assert theirs[2].bias.item() == pytest.approx(before - 1)


def test_closing_a_report_frees_the_model_and_its_activations():
    model, made = small_model(), Witness()
    model[1].register_forward_hook(lambda module, inputs, output: made.append(weakref.ref(output.untyped_storage())))
    report = gradviz.check(model, data(2000, 4))
    report.rerun(stop=ids_of(report, "tanh")).close()
    made.append(weakref.ref(model[0].weight))
    del model
    report.close()
    gc.collect()
    assert [reference() for reference in made] == [None, None]


def test_a_very_deep_chain():
    w = nn.Parameter(torch.tensor(1.0))

    def loss():
        h = w.detach()
        for _ in range(5000):
            h = -h
        return h

    report = gradviz.check(loss)
    assert report.rerun(release=[only_alarm(report, "stop_gradient").node]).parameters["w"].norm == 1.0


@pytest.mark.slow
def test_a_chain_deeper_than_the_stack_is_freed_without_a_crash(tmp_path):
    script = """
import concurrent.futures, functools, threading, torch, gradviz
w = torch.ones(2, requires_grad=True)
chain = lambda: functools.reduce(lambda h, _: h * 1.0, range(40_000), w).sum()
threading.stack_size(2**21)
assert concurrent.futures.ThreadPoolExecutor().submit(lambda: gradviz.check(chain).ok).result()
"""
    run_script(tmp_path, script)


def test_the_meta_device_has_no_values_and_shows_the_structure():
    model, x = small_model().to("meta"), X.to("meta")
    report = gradviz.check(lambda: model[2](model[0](x).detach()).sum(), wrt=model)
    assert only_alarm(report, "stop_gradient").parameters == ("0.weight", "0.bias") and report.unchecked


def test_torch_is_the_only_framework_needed(tmp_path):
    code = """
    import sys
    others = ["tensorflow", "keras", "tf_keras", "jax", "jaxlib", "pytensor", "paddle", "transformers"]

    class Absent:
        def find_spec(self, name, path=None, target=None):
            if name in others:
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Absent())
    import gradviz

    def step():
        import torch  # the check wakes up when its code imports the framework
        model = torch.nn.Linear(3, 1)
        return model(torch.ones(2, 3)).detach().sum()

    report = gradviz.check(step, verify=True)
    assert report.findings[0].kind == "stop_gradient", str(report)
    assert report.rerun(release=[report.findings[0].node]).ok
    for name in ("flow.svg", "flow.html", "flow.json"):
        report.save(name)
    assert gradviz.load("flow.json").findings == report.findings
    assert not set(others) & set(sys.modules)
    """
    run_script(tmp_path, code)


def test_a_graph_that_outlives_its_check_holds_nothing_of_it():
    model, kept, made = small_model(), Witness(), Witness()

    def loss():
        kept.append(model(X).square().mean())
        aside = torch.ones(5000).exp()
        made.append(weakref.ref(aside.untyped_storage()))
        kept[0].backward(retain_graph=True)

    report = gradviz.check(loss)
    report.close()
    del report
    assert made[0]() is None
    expected = torch.autograd.grad(model(X).square().mean(), list(model.parameters()))
    torch.testing.assert_close(torch.autograd.grad(kept[0], list(model.parameters())), expected)


def test_a_hook_that_the_code_puts_on_a_node_runs_there_alone_and_can_be_removed():
    w, calls = nn.Parameter(data(3)), Witness()

    def loss():
        h = w.sin()
        h.grad_fn.register_hook(lambda leaving, arriving: calls.append("kept"))
        h.grad_fn.register_hook(lambda leaving, arriving: calls.append("removed")).remove()
        return h.tanh().sum()

    assert gradviz.check(loss).ok
    assert calls == ["kept"]


def test_pytorch_outside_site_packages_is_not_taken_for_the_users_code(tmp_path):
    (tmp_path / "torch").symlink_to(torch.__path__[0])
    code = """
        import torch, gradviz
        assert "site-packages" not in torch.__file__
        w = torch.nn.Parameter(torch.ones(3))
        [finding] = gradviz.check(lambda: torch.distributions.Normal(w, 1.0).sample().sum()).findings
        assert finding.source.file.endswith("script.py") and "rsample" in finding.fix, finding
    """
    run_script(tmp_path, code)
