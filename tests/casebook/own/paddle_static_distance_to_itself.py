"""A static metric-learning job takes the root of pairwise distances, whose diagonal is zero."""

import numpy as np
import paddle

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {}, "own_backward": True}


def build():
    paddle.enable_static()
    batch = np.random.default_rng(0).random((4, 3), dtype="float32")

    def cell():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            points = paddle.static.nn.fc(paddle.static.data("x", [4, 3]), 5)
            squares = (points.unsqueeze(0) - points.unsqueeze(1)).square().sum(axis=-1)
            loss = paddle.sqrt(squares).mean()  # culprit
            paddle.optimizer.Adam(0.01).minimize(loss)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        for _ in range(100):
            (value,) = executor.run(main, feed={"x": batch}, fetch_list=[loss])
            print(value)

    return cell, (), {}
