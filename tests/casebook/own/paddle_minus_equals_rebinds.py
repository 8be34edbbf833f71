"""Gradient descent by hand: `w -= ...` makes a new tensor in Paddle, and the second step has no gradient."""

import paddle

EXPECT = {"kind": ["stop_gradient", "not_recorded"], "parameters": {}, "own_backward": True, "raises": "TypeError"}


def build():
    paddle.seed(0)
    x, y = paddle.randn([8, 2]), paddle.randn([8])

    def train():
        w = paddle.to_tensor([0.5, -0.5], stop_gradient=False)
        for _ in range(5):
            loss = ((x @ w - y) ** 2).mean()  # culprit
            loss.backward()
            with paddle.no_grad():  # culprit
                w -= 0.1 * w.grad  # culprit

    return train, (), {}
