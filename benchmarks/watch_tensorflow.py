"""A watched training step against the same compiled step alone. The goal is at most 1.05×."""

from _keras_models import keras, plain_step, resnet, tf, transformer
from _timing import ratios

import gradviz


def measure(loss, weights, repeats):
    optimizer = keras.optimizers.Adam(1e-5)
    step = tf.function(lambda: optimizer.apply(plain_step(loss, weights), weights))

    def repeated(function):
        return lambda: [function() for _ in range(repeats)]

    base, found = ratios(repeated(step), {"watched": repeated(gradviz.watch(step))}, rounds=15, warm_up=2)
    return base / repeats, found["watched"]


def main():
    keras.utils.set_random_seed(0)
    print(f"{'':28}{'plain step':>12}{'watched':>9}")
    workloads = [
        ("ResNet50, batch 4", resnet, 1),
        ("ResNet50, batch 16", lambda: resnet(16), 1),
        ("transformer", transformer, 10),
    ]
    for name, build, repeats in workloads:
        base, ratio = measure(*build(), repeats)
        print(f"{name:28}{base * 1e3:9.0f} ms{ratio:8.3f}×", flush=True)


if __name__ == "__main__":
    main()
