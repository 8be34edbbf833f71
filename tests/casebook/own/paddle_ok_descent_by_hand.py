"""Healthy: three ways to update plain tensors by hand."""

import paddle

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    paddle.seed(0)
    x, y = paddle.randn([8, 2]), paddle.randn([8])

    def train():
        w, b, c = (paddle.to_tensor(start, stop_gradient=False) for start in ([0.5, -0.5], [0.1], [1.5]))
        for _ in range(10_000):
            ((c * (x @ w) + b - y) ** 2).mean().backward()
            w.set_value(w - 0.1 * w.grad)
            with paddle.no_grad():
                b.subtract_(0.1 * b.grad)
            c = (c - 0.1 * c.grad).detach()
            c.stop_gradient = False
            w.clear_grad()
            b.clear_grad()

    return train, (), {}
