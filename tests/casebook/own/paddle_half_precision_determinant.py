"""A flow's log-determinant is taken in float16, for which there is no kernel."""

import paddle

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "RuntimeError"}


def build():
    paddle.seed(0)
    mixing = paddle.create_parameter([3, 3], "float32")

    def step():
        return -paddle.linalg.det(mixing.astype("float16")).abs().log()  # culprit

    return step, (), {}
