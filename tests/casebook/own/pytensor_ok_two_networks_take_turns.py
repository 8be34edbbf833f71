"""Healthy: a GAN with two compiled steps, each of which trains its own network."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"generator": "flowing", "critic": "flowing"}, "own_backward": True}


def build():
    rng = np.random.default_rng(0)
    generator, critic = pytensor.shared(rng.normal(size=(2, 3)), name="generator"), pytensor.shared(rng.normal(size=3), name="critic")

    def train():
        noise, real = pt.matrix("noise"), pt.matrix("real")
        on_fake, on_real = pt.sigmoid(pt.tanh(noise @ generator) @ critic), pt.sigmoid(real @ critic)
        critic_cost, generator_cost = -pt.log(on_real).mean() - pt.log(1 - on_fake).mean(), -pt.log(on_fake).mean()

        def stepper(inputs, cost, w):
            return pytensor.function(inputs, cost, updates={w: w - 0.05 * pytensor.grad(cost, w)}, mode="FAST_COMPILE")

        train_critic, train_generator = stepper([noise, real], critic_cost, critic), stepper([noise], generator_cost, generator)
        for _ in range(500):
            train_critic(rng.normal(size=(5, 2)), rng.normal(size=(5, 3)))
            train_generator(rng.normal(size=(5, 2)))
    return train, (), {"wrt": [generator, critic]}
