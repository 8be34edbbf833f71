"""A check and a toggle against a plain step, in Paddle. Name workloads to run only those."""

import sys

import paddle
from _timing import ratios
from paddle import nn

import gradviz


def resnet50():
    model, x, y = paddle.vision.models.resnet50(), paddle.randn([2, 3, 128, 128]), paddle.randint(0, 1000, [2])
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def transformer(is_compiled=False):
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024), 4), paddle.randn([4, 128, 256])
    model = paddle.jit.to_static(model, full_graph=True, backend=None) if is_compiled else model
    return model, lambda: (model(x) - x).square().mean()


def rnn():
    cell, x = nn.SimpleRNNCell(64, 64), paddle.randn([200, 16, 64])
    return cell, lambda: nn.RNN(cell, time_major=True)(x)[0].square().mean()


WORKLOADS = {"resnet50": resnet50, "transformer": transformer, "compiled": lambda: transformer(True), "rnn": rnn}


def measure(build):
    model, loss = build()
    optimizer = paddle.optimizer.Momentum(1e-5, parameters=model.parameters())

    def step():
        loss().backward()
        optimizer.step()
        optimizer.clear_grad()

    report = gradviz.check(step, compiled=False)
    first = next(node.id for node in report.nodes.values() if node.op in ("conv2d", "linear", "matmul"))
    # A stop there leaves nearly all of the pass to be done.
    _, toggled = ratios(step, {"toggle": lambda: report.rerun(stop=[first])}, rounds=5)
    report.close()
    base, checked = ratios(step, {"check": lambda: gradviz.check(step, compiled=False).close()}, rounds=5)
    return base, checked["check"], toggled["toggle"]


def main():
    paddle.seed(0)
    print(f"{'':14}{'plain step':>12}{'check':>9}{'toggle':>9}")
    for name in sys.argv[1:] or WORKLOADS:
        base, check, toggle = measure(WORKLOADS[name])
        print(f"{name:14}{base * 1e3:9.0f} ms{check:8.1f}×{toggle:8.1f}×", flush=True)


if __name__ == "__main__":
    main()
