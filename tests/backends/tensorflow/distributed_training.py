"""Training under a strategy, in a process of its own, since devices and clusters are set before TensorFlow starts.

`python distributed_training.py mirrored`, or `... workers` with TF_CONFIG set. It prints what it saw as JSON.
"""

import contextlib
import json
import sys

import numpy as np
import tensorflow as tf

import gradviz

if sys.argv[1] == "mirrored":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

import keras


def root_loss(y, prediction):
    return tf.square(prediction - tf.sqrt(y))


class Training:
    def __init__(self, cut=False):
        keras.utils.set_random_seed(0)
        middle = keras.layers.Lambda(tf.stop_gradient, output_shape=(6,)) if cut else keras.layers.Identity()
        with strategy.scope():
            first, norm = keras.layers.Dense(6, "tanh", name="first"), keras.layers.BatchNormalization(name="norm")
            layers = [keras.Input((4,)), first, middle, norm, keras.layers.Dense(1, name="last")]
            self.model = keras.Sequential(layers, name="net")
            self.optimizer = keras.optimizers.Adam(0.01)
            self.optimizer.build(self.model.trainable_weights)
        self.step = tf.function(lambda batch: strategy.run(self.replica_step, batch))

    def replica_step(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(root_loss(y, self.model(x, training=True)))
        gradients = tape.gradient(loss, self.model.trainable_weights)
        self.optimizer.apply(gradients, self.model.trainable_weights)
        return loss

    def state(self):
        variables = (*self.model.variables, *self.optimizer.variables)
        return [copy.numpy().tolist() for v in variables for copy in strategy.experimental_local_results(v.value)]


def arrays(step, replica, poisoned=None):
    random = np.random.default_rng([step, replica])
    x, y = random.standard_normal((8, 4), np.float32), random.random((8, 1), np.float32)
    return x, -y if (step, replica) == poisoned else y


def batch(step, poisoned=None):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tuple(map(tf.constant, arrays(step, context.replica_id_in_sync_group, poisoned)))
    )


def first_alarm(report):
    finding = report.findings[0]
    return [finding.kind, report.nodes[finding.node].op, finding.source and finding.source.code, *finding.parameters]


def watched_steps():
    plain, watched = Training(), Training()
    step, seen = gradviz.watch(watched.step, every=2), {}
    for number in range(10):
        try:
            step(batch(number, poisoned=(7, 1)))
            plain.step(batch(number))
        except gradviz.BadStep as bad:
            seen = {"step": bad.step, "text": str(bad.report), "alarm": first_alarm(bad.report)}
            seen["nothing lost"] = watched.state() == plain.state()
    return seen | {"goes on": watched.state() == plain.state(), "layers": list(step.history)}


def watched_iterator():
    training = Training()
    parts = [arrays(step, replica, poisoned=(3, 1)) for step in range(6) for replica in range(2)]
    rows = tf.data.Dataset.from_tensor_slices(tuple(np.concatenate(column) for column in zip(*parts, strict=True)))
    iterator = iter(strategy.experimental_distribute_dataset(rows.batch(16)))
    step = gradviz.watch(tf.function(lambda batches: strategy.run(training.replica_step, next(batches))))
    try:
        while True:
            step(iterator)
    except gradviz.BadStep as bad:
        return {"step": bad.step, "alarm": first_alarm(bad.report)}


def watched_after_plain_steps():
    plain, watched = Training(), Training()
    step = gradviz.watch(watched.step)
    try:
        for number in range(5):
            (step if number else watched.step)(batch(number, poisoned=(3, 1)))
            plain.step(batch(number))
    except gradviz.BadStep as bad:
        return {"step": bad.step, "alarm": first_alarm(bad.report), "nothing lost": watched.state() == plain.state()}


def checked_steps():
    healthy, cut = Training(), Training(cut=True)
    before = healthy.state()

    def loop():
        for number in range(10**6):
            healthy.step(batch(number))

    report = gradviz.check(loop)
    seen = {"ok": report.ok, "names": list(report.parameters), "passes": len(report.passes), "text": str(report)}
    seen["untouched"] = healthy.state() == before
    report = gradviz.check(cut.step, batch(0))
    released = report.rerun(release=[f.node for f in report.findings if f.kind == "stop_gradient"])
    return seen | {"alarm": first_alarm(report), "released": released.parameters["net/first/kernel"].state}


def checked_model():
    model = Training().model
    with strategy.scope():
        model.compile("sgd", root_loss)
    x, y = arrays(0, 0)
    report = gradviz.check(model, x, y)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(root_loss(y, model(x, training=True)))
    plain = float(tf.norm(tape.gradient(loss, model.weights[0])))
    return {"ok": report.ok, "norms": [report.parameters["net/first/kernel"].norm, plain]}


def watched_fit():
    model = Training().model
    with strategy.scope():
        model.compile("sgd", root_loss)
    parts = [arrays(step, replica, poisoned=(4, 1)) for step in range(6) for replica in range(2)]
    x, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    checked = gradviz.check(lambda: model.fit(x, y, batch_size=16, shuffle=False, verbose=0))
    try:
        with gradviz.watch(model):
            model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    except gradviz.BadStep as bad:
        is_finite = all(np.isfinite(weight).all() for weight in model.get_weights())
        return {"ok": checked.ok, "step": bad.step, "text": str(bad.report), "finite": is_finite}


def watched_legacy_fit():
    import tf_keras

    def weights(around):
        tf_keras.utils.set_random_seed(0)
        with strategy.scope():
            model = tf_keras.Sequential([tf_keras.layers.Dropout(0.3, input_shape=(4,)), tf_keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        with around(model):
            model.fit(*arrays(0, 0), batch_size=6, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[0].tolist()

    return [weights(gradviz.watch), weights(contextlib.nullcontext)]


def watched_replica():
    try:
        strategy.run(gradviz.watch(Training().replica_step), batch(0))
    except RuntimeError as refusal:
        return str(refusal)


jobs = [
    watched_steps,
    watched_after_plain_steps,
    checked_steps,
]
if sys.argv[1] == "mirrored":
    jobs += [checked_model, watched_iterator, watched_fit, watched_legacy_fit, watched_replica]
print(json.dumps({job.__name__: job() for job in jobs}))
