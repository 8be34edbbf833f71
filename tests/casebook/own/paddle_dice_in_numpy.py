"""A segmentation loss is computed with NumPy and handed back as a tensor."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"conv": "none"}, "own_backward": True}


def dice_loss(logits, mask):
    predicted = F.sigmoid(logits).numpy()  # culprit
    overlap = np.sum(predicted * mask)
    score = 1 - 2 * overlap / (predicted.sum() + mask.sum())
    return paddle.to_tensor(score, dtype="float32", stop_gradient=False)


def build():
    paddle.seed(0)
    conv = nn.Conv2D(1, 1, 3, padding=1)
    optimizer = paddle.optimizer.Adam(parameters=conv.parameters())
    image, mask = paddle.randn([2, 1, 5, 5]), np.ones((2, 1, 5, 5), "float32")

    def step():
        dice_loss(conv(image), mask).backward()
        optimizer.step()

    return step, (), {"wrt": {"conv": conv.weight}}
