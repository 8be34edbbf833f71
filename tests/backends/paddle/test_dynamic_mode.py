"""Dynamic mode, point by point. The oracle is plain Paddle, or the same code edited by hand."""

import subprocess
import sys
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.cases import alarms
from support.witness import Witness

import gradviz
from gradviz.errors import UsageError
from gradviz.trace.model import Toggles


class Pair:
    """Two layers, with `middle` between them."""

    def __init__(self, middle=lambda h: h):
        paddle.seed(0)
        self.first, self.second, self.x, self.middle = nn.Linear(3, 4), nn.Linear(4, 1), paddle.randn([5, 3]), middle
        self.wrt = {"first": self.first.weight, "second": self.second.weight}
        self.optimizer = paddle.optimizer.SGD(0.5, [*self.first.parameters(), *self.second.parameters()])

    def loss(self):
        return (self.second(self.middle(paddle.tanh(self.first(self.x)))) - 1).square().mean()

    def step(self):
        self.optimizer.clear_grad()
        self.loss().backward()
        self.optimizer.step()

    def check(self, **options):
        return gradviz.check(self.loss, wrt=self.wrt, **options)

    def assert_matches(self, parameters):
        self.step()
        for name, weight in self.wrt.items():
            expected = None if weight.grad is None else pytest.approx(np.linalg.norm(weight.grad), rel=1e-5)
            assert parameters[name].norm == expected


def flagged(h):
    h.stop_gradient = True
    return h


def under_no_grad(h):
    with paddle.no_grad():
        return h * 1


def switched_off(h):
    with paddle.set_grad_enabled(False):
        return h * 1


@pytest.mark.parametrize(
    ("middle", "line"),
    [
        (flagged, "h.stop_gradient = True"),
        (under_no_grad, "with paddle.no_grad():"),
        (switched_off, "with paddle.set_grad_enabled(False):"),
        (lambda h: h.data, "h.data"),
        (lambda h: h.clone().detach_(), "detach_()"),
    ],
)
def test_a_boundary_has_its_line_and_can_be_lifted(middle, line):
    report = Pair(middle).check()
    [finding] = alarms(report)
    assert (finding.kind, finding.parameters) == ("stop_gradient", ("first",)) and line in finding.source.code
    Pair(middle).assert_matches(report.parameters)
    Pair().assert_matches(report.rerun(release=[finding.node]).parameters)


def test_the_flag_cuts_only_later_uses_and_can_be_taken_back():
    def middle(h):
        early = h * 2
        h.stop_gradient = True
        late = h * 3
        h.stop_gradient = False
        return early + late + h

    report = Pair(middle).check()
    assert report.ok and [finding.source.code for finding in report.findings] == ["h.stop_gradient = True"]
    Pair(middle).assert_matches(report.parameters)


def test_the_name_of_a_tensor_flagged_before_the_check_chooses_only_the_line():
    pair = Pair()
    features = pair.first(pair.x)
    features.stop_gradient = True
    alias = features
    named = gradviz.check(lambda: pair.second(features).mean(), wrt=pair.wrt)
    renamed = gradviz.check(lambda: pair.second(alias).mean(), wrt=pair.wrt)
    [guessed], [plain] = alarms(named), alarms(renamed)
    assert guessed.source.code == "features.stop_gradient = True"
    assert plain.source.code != guessed.source.code
    assert (guessed.kind, guessed.parameters) == (plain.kind, plain.parameters) == ("stop_gradient", ("first",))
    assert named.loss == renamed.loss == pytest.approx(pair.second(features).mean().item())


def test_a_flag_set_on_a_parameter_has_its_line_and_is_undone():
    pair = Pair()

    def loss():
        pair.first.weight.trainable = False
        return pair.loss()

    report = gradviz.check(loss, wrt=pair.wrt)
    [finding] = alarms(report)
    assert (finding.kind, finding.source.code) == ("stop_gradient", "pair.first.weight.trainable = False")
    assert gradviz.check(loss).ok and not pair.first.weight.stop_gradient
    pair.assert_matches(report.rerun(release=[finding.node]).parameters)


def test_a_default_flag_is_not_recorded_and_the_fix_works():
    pair = Pair()

    def saliency():
        pair.loss().backward()
        return pair.x.grad.abs()

    [finding] = alarms(gradviz.check(saliency))
    assert finding.kind == "not_recorded" and "x.stop_gradient = False" in finding.fix
    pair.x.stop_gradient = False
    assert gradviz.check(saliency).ok


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: paddle.to_tensor(np.tanh(np.asarray(h))),
        lambda h: paddle.to_tensor(h.tolist()),
        lambda h: paddle.to_tensor(h),
        lambda h: paddle.Tensor(h.numpy() * 2),
        lambda h: paddle.assign(h.numpy()),
        lambda h: paddle.create_parameter(h.shape, h.dtype, default_initializer=nn.initializer.Assign(h)),
        lambda h: paddle.create_parameter(h.shape, h.dtype, default_initializer=nn.initializer.Assign(h.numpy())),
        lambda h: nn.Parameter(h),
        lambda h: paddle.ones([5, 4]) * h.mean().item(),
        lambda h: paddle.full([5, 4], float(h.mean())),
    ],
)
def test_an_exit_is_found(middle):
    report = Pair(middle).check()
    [finding] = alarms(report)
    assert (finding.kind, finding.parameters) == ("left_graph", ("first",)) and "lambda h" in finding.source.code


def test_a_toggle_reaches_later_steps():
    pair = Pair(flagged)
    report = gradviz.check(lambda: [pair.step() for _ in range(2)], wrt=pair.wrt)
    released = report.rerun(release=[node.id for node in report.nodes.values() if node.op == "stop_gradient"])
    edited = Pair()
    edited.step()
    assert released.ok and released.passes[1].loss == pytest.approx(edited.loss().item())
    edited.assert_matches(released.passes[1].parameters)


def test_a_toggle_reaches_an_inner_gradient():
    def penalised(middle):
        pair = Pair(middle)
        pair.x.stop_gradient, plain = False, pair.loss
        pair.loss = lambda: (
            paddle.grad(plain() + pair.x.square().sum(), pair.x, create_graph=True)[0].square().sum() + plain()
        )
        return pair

    report = penalised(flagged).check()
    released = report.rerun(release=[node.id for node in report.nodes.values() if node.op == "stop_gradient"])
    penalised(lambda h: h).assert_matches(released.parameters)


def test_a_nan_in_a_second_derivative_is_not_blamed_on_the_first_layer():
    pair = Pair()
    pair.x.stop_gradient = False

    def loss():
        (slope,) = paddle.grad(pair.loss(), pair.x, create_graph=True)
        return paddle.sqrt(slope * 0).sum()

    report = gradviz.check(loss, wrt=pair.wrt)
    assert [report.nodes[finding.node].op for finding in alarms(report)] == ["sqrt"]


def generator(on_labels, on_samples):
    """The founding case: tokens go through argmax, unsqueeze and one_hot, on two branches."""
    paddle.seed(0)
    words, critic, state, text = nn.Linear(6, 9), nn.Linear(9, 1), paddle.randn([4, 6]), paddle.randn([4, 9])

    def loss():
        return F.softplus(critic(on_labels(text)) - critic(on_samples(words(state)))).mean()

    return gradviz.check(loss, wrt={"words": words.weight, "critic": critic.weight})


def labels(scores):
    return F.one_hot(paddle.unsqueeze(paddle.argmax(scores, axis=1), 1), 9)


def samples(scores):
    tokens = paddle.argmax(scores, axis=1)
    return F.one_hot(paddle.unsqueeze(tokens, 1), 9)


def test_one_hot_is_harmless_on_the_labels_and_the_fault_in_the_generator():
    report = generator(labels, samples)
    [fault] = alarms(report)
    assert (fault.kind, fault.source.code) == ("non_differentiable", "tokens = paddle.argmax(scores, axis=1)")
    assert any("needs no gradient" in note.message and "one_hot" in note.source.code for note in report.findings[1:])
    assert "soft + (hard - soft).detach()" in fault.fix

    def fixed(scores):
        soft, hard = F.softmax(scores).unsqueeze(1), samples(scores)
        return soft + (hard - soft).detach()

    report = generator(labels, fixed)
    assert report.ok and any("needs no gradient" in note.message for note in report.findings)


def test_a_straight_through_trial_equals_the_edit():
    report = Pair(paddle.round).check()
    trial = report._with_toggles(Toggles(through=frozenset({alarms(report)[0].node})))
    Pair(lambda h: h + (h.round() - h).detach()).assert_matches(trial.parameters)


def test_to_static_is_opened_and_compared():
    pair = Pair(paddle.jit.to_static(flagged, full_graph=True, backend=None))
    assert alarms(pair.check())[0].source.code == "h.stop_gradient = True"
    assert any("compiled=False" in sentence for sentence in pair.check(compiled=False).unchecked)
    factor = [1.0]

    def scaled(h):
        return h * factor[0]

    pair = Pair(paddle.jit.to_static(scaled, full_graph=True, backend=None))
    pair.loss()
    assert pair.check().ok
    factor[0] = 3.0  # which the compiled function has frozen
    assert [finding.kind for finding in alarms(pair.check())] == ["mode_mismatch"]


def test_a_graph_from_before_the_check_is_followed():
    pair = Pair()
    hidden = pair.first(pair.x)
    report = gradviz.check(lambda: pair.second(hidden).sum(), wrt=pair.wrt)
    assert report.ok and pair.first.weight.grad is None
    pair.second(hidden).sum().backward()
    assert report.parameters["first"].norm == pytest.approx(np.linalg.norm(pair.first.weight.grad))


def test_a_hook_that_zeroes_the_gradient_is_the_cause():
    def middle(h):
        h.register_hook(lambda gradient: gradient * 0)
        return h

    [finding] = alarms(Pair(middle).check())
    assert finding.kind == "zero_gradient" and "register_hook" in finding.source.code


def test_clearing_before_the_step_is_found():
    pair = Pair()

    def step():
        pair.loss().backward()
        pair.optimizer.clear_grad()
        pair.optimizer.step()

    assert [finding.kind for finding in alarms(gradviz.check(step))] == ["not_optimized"]


def test_edits_of_old_tensors_are_undone():
    pair, counter, table = Pair(), paddle.zeros([2]), paddle.zeros([2, 4])
    before = [tensor.numpy() for tensor in (pair.first.weight, pair.second.weight, pair.first.bias)]

    def loss():
        counter.add_(paddle.ones([2]))
        pair.first.weight.data.scale_(2.0)
        pair.second.weight.data = paddle.ones([4, 1])
        pair.first.set_state_dict({"weight": paddle.ones([3, 4]), "bias": paddle.ones([4])})
        table[0] = pair.first(pair.x)[0]
        return pair.loss() + table.sum()

    assert gradviz.check(loss).ok
    for tensor, array in zip((pair.first.weight, pair.second.weight, pair.first.bias), before, strict=True):
        np.testing.assert_array_equal(tensor, array)
    assert not counter.numpy().any() and not table.numpy().any() and table.stop_gradient and table.is_leaf


def test_a_model_that_the_code_builds_keeps_its_first_weights():
    made = Witness()

    def cell():
        made.append(pair := Pair())
        pair.first.bias.set_value(np.ones(4, "float32"))
        pair.step()

    assert gradviz.check(cell).ok
    np.testing.assert_array_equal(made[0].first.weight, Pair().first.weight)
    np.testing.assert_array_equal(made[0].first.bias, np.ones(4))


def test_an_optimizers_checkpoint_has_the_same_names_after_a_check():
    def names(interlude):
        with paddle.utils.unique_name.guard():
            pair = Pair()
            pair.optimizer = paddle.optimizer.Adam(parameters=pair.first.parameters() + pair.second.parameters())
            interlude(pair.step)
            pair.step()
            return list(pair.optimizer.state_dict())

    assert names(gradviz.check) == names(lambda step: None)


def test_every_patch_is_undone_and_other_threads_are_not_recorded():
    owners = (paddle.Tensor, paddle._C_ops, paddle.nn.Layer, paddle.base.core, type(paddle.autograd.PyLayer))
    pair, before = Pair(), [dict(vars(owner)) for owner in owners]

    def loss():
        thread = threading.Thread(target=lambda: paddle.erf(paddle.ones([2])))
        thread.start()
        thread.join()
        return pair.loss()

    assert "erf" not in {node.op for node in gradviz.check(loss).nodes.values()}
    for owner, table in zip(owners, before, strict=True):
        assert vars(owner).keys() == table.keys() and all(vars(owner)[name] is item for name, item in table.items())


def test_the_journal_names_the_running_op(tmp_path):
    path, seen = tmp_path / "journal", Witness()

    def middle(h):
        h.register_hook(lambda gradient: seen.append(gradviz.load(path)))
        return h

    Pair(middle).check(journal=path)
    [finding] = seen[0].findings
    assert finding.kind == "crash" and "register_hook" in finding.source.code


def test_layers_and_models_are_targets():
    network = nn.Sequential(nn.Linear(3, 4), nn.Softmax())
    report = gradviz.check(network, paddle.randn([2, 3]))
    assert report.ok and list(report.parameters) == ["0.weight", "0.bias"]
    assert {node.scope for node in report.nodes.values() if node.op == "softmax"} == {"Sequential/1"}
    model = paddle.Model(network)
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), nn.MSELoss())
    assert gradviz.check(model, paddle.randn([2, 3]), paddle.eye(2, 4)).ok
    for target, arguments, words in [(network, (1, 2), "has no loss"), (paddle.ones([1]), (), "pass a function")]:
        with pytest.raises(UsageError, match=words):
            gradviz.check(target, *arguments)


ALONE = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("tensorflow", "keras", "torch", "jax", "pytensor"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import gradviz

def cell():
    import paddle
    return paddle.nn.Linear(2, 2)(paddle.ones([1, 2])).detach().sum()

print(gradviz.check(cell).findings[0].kind)
"""


def test_it_works_with_only_paddle_and_when_the_code_imports_it():
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True, timeout=120, check=False)
    assert done.stdout.strip() == "stop_gradient", done.stderr


def test_a_flag_from_before_the_check_has_its_line():
    pair = Pair()
    features = pair.first(pair.x)
    features.stop_gradient = True
    [finding] = alarms(gradviz.check(lambda: pair.second(features).sum(), wrt=pair.wrt))
    assert (finding.kind, finding.source.code) == ("stop_gradient", "features.stop_gradient = True")


def test_a_scaled_parameter_is_no_leaf_and_never_updated():
    weight, x = paddle.create_parameter([3], "float32") * 0.1, paddle.randn([3])
    optimizer = paddle.optimizer.SGD(0.1, [weight])

    def step():
        (x * weight).sum().backward()
        optimizer.step()

    assert [(each.kind, each.parameters) for each in alarms(gradviz.check(step))] == [("not_optimized", ("weight",))]


def test_set_state_dict_is_an_exit():
    pair, copied = Pair(), nn.Linear(3, 4)

    def loss():
        copied.set_state_dict({"weight": pair.first.weight * 2, "bias": pair.first.bias * 2})
        return copied(pair.x).sum()

    [finding] = alarms(gradviz.check(loss, wrt=pair.first))
    assert finding.kind == "left_graph" and "set_state_dict" in finding.source.code


def test_a_loop_that_updates_in_numpy_is_stopped():
    pair = Pair()
    del pair.optimizer

    def train():
        for _ in range(100):
            pair.loss().backward()
            for weight in pair.first.parameters() + pair.second.parameters():
                weight.set_value(weight.numpy() - 0.1 * weight.grad.numpy())
                weight.clear_grad()

    report = gradviz.check(train)
    assert report.ok and len(report.passes) == 2


def test_a_recurrent_layer_needs_training_mode():
    layer, x = nn.LSTM(3, 3), paddle.randn([1, 2, 3])
    layer.eval()
    with pytest.raises(RuntimeError):
        layer(x)[0].sum().backward()
    assert "`train()`" in alarms(gradviz.check(lambda: layer(x)[0].sum()))[0].fix
    layer.train()
    assert gradviz.check(lambda: layer(x)[0].sum()).ok


def test_a_loaded_model_is_one_op(tmp_path):
    paddle.jit.save(nn.Linear(4, 4), str(tmp_path / "model"), [paddle.static.InputSpec([None, 4])])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    loaded.train()
    report = Pair(loaded).check()
    assert report.ok and any("paddle.jit.load" in sentence for sentence in report.unchecked), str(report)
    Pair(loaded).assert_matches(report.parameters)


def test_the_optimizer_would_step_what_a_release_gives_a_gradient():
    cut = Pair(lambda h: h.detach())
    report = gradviz.check(cut.step, wrt=cut.wrt)
    released = report.rerun(release=[node.id for node in report.nodes.values() if node.op == "detach"])
    assert released.ok, str(released)
    Pair().assert_matches(released.parameters)


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_toggles_pass_adaptive_pooling(pool):
    def pooled(h):
        return pool(paddle.stack([h, h.sin()], 2).unsqueeze(3), 1).flatten(1)

    report = Pair(lambda h: pooled(h).detach()).check()
    released = report.rerun(release=[node.id for node in report.nodes.values() if node.op == "detach"])
    assert released.ok, str(released)
    Pair(pooled).assert_matches(released.parameters)


def test_a_starving_stop_shows_what_arrives_at_it():
    by_hand, report = Pair(), Pair().check()
    hidden = paddle.tanh(by_hand.first(by_hand.x)).detach()
    hidden.stop_gradient = False
    (by_hand.second(hidden) - 1).square().mean().backward()
    [tanh] = [position for position, node in enumerate(report.nodes.values()) if node.op == "tanh"]
    stopped = report.rerun(stop=[list(report.nodes)[tanh]])
    Pair(paddle.Tensor.detach).assert_matches(stopped.parameters)
    arrived = stopped._trace.passes[0].arrived[stopped._trace.nodes[tanh].outputs[0]]
    assert arrived.norm == pytest.approx(np.linalg.norm(hidden.grad), rel=1e-5)


def test_a_starving_stop_gives_no_gradient_to_a_source_that_the_code_cut():
    pair = Pair()

    def step():
        hidden = paddle.tanh(pair.first(pair.x))
        cut = hidden.detach() * 2
        loss = (pair.second(hidden + cut) - 1).square().mean()
        paddle.grad(loss, [cut, *pair.wrt.values()], allow_unused=True)

    report = gradviz.check(step)
    unreached = {name for name, parameter in report.parameters.items() if parameter.norm is None}
    stopped = report.rerun(stop=[node.id for node in report.nodes.values() if node.op == "tanh"])
    assert len(unreached) == 1 and stopped.parameters[unreached.pop()].norm is None


@pytest.mark.parametrize("scale", [1, 1e4], ids=["nothing gets through", "the whole part does"])
def test_a_cast_to_integers_and_back_gets_no_tick(scale):
    pair = Pair(lambda h: (h * 10).astype("int64").astype("float32"))
    [finding] = alarms(gradviz.check(lambda: pair.loss() * scale / 100, wrt=pair.wrt))
    assert (finding.kind, finding.parameters) == ("non_differentiable", ("first",))
    pair.middle = lambda h: h * 10 + (paddle.round(h * 10) - h * 10).detach()
    assert gradviz.check(lambda: pair.loss() * scale / 100, wrt=pair.wrt).ok
