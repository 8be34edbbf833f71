"""Healthy: the high-level fit trains a head on a frozen convolutional base with batch normalisation."""

import paddle
from paddle import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    paddle.seed(0)
    images, labels = paddle.randn([40, 1, 6, 6]), paddle.randint(0, 3, [40, 1])

    def cell():
        base = nn.Sequential(nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten())
        for p in base.parameters():
            p.stop_gradient = True
        model = paddle.Model(nn.Sequential(base, nn.Linear(16, 3)))
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        model.fit(paddle.io.TensorDataset([images, labels]), batch_size=4, epochs=50, verbose=0)

    return cell, (), {}
