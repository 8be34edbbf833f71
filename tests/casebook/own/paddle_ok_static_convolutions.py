"""Healthy: a static classifier with batch normalisation, one_hot labels, a schedule and a test copy."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        image, label = paddle.static.data("image", [-1, 1, 6, 6]), paddle.static.data("label", [-1], "int64")
        net = nn.Sequential(nn.Conv2D(1, 3, 3), nn.BatchNorm2D(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 4))
        logits = net(image)
        wanted = F.label_smooth(F.one_hot(label, 4))
        wanted.stop_gradient = True
        loss = F.cross_entropy(logits, wanted, soft_label=True)
        accuracy = (logits.argmax(axis=1) == label).astype("float32").mean()
        for_tests = main.clone()
        rate = paddle.optimizer.lr.StepDecay(0.1, 1)
        paddle.optimizer.Momentum(rate, weight_decay=1e-4, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    executor = paddle.static.Executor()
    executor.run(startup)
    feed = {"image": np.random.default_rng(0).random((4, 1, 6, 6), dtype="float32"), "label": np.arange(4)}

    def train():
        for _ in range(30):
            executor.run(main, feed=feed, fetch_list=[loss, accuracy])
            executor.run(for_tests, feed=feed)
            rate.step()

    return train, (), {}
