"""The training runs whose memory is measured. Each imports its own framework, and has taken one step when it returns.

So the optimizer's state exists before the run, as in a notebook whose model has already trained.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


class Workload(NamedTuple):
    train: Callable[[], None]
    state_bytes: int  # of the weights and the optimizer's state, which a check copies once to put them back
    device_peak: Callable[[], int] = lambda: 0


def gpt2(layers, width, vocabulary, tokens, micro_batches, evaluation_batches=0):
    """One update of Adam with checkpointing and accumulation, after an evaluation."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=width // 64, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0
    )
    config.use_cache = False
    model = transformers.GPT2LMHeadModel(config)
    model.activation_checkpointing_enable()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    batches = torch.randint(vocabulary, (max(micro_batches, evaluation_batches), 1, tokens))

    def train(micro_batches=micro_batches, evaluation_batches=evaluation_batches):
        model.eval()
        with torch.no_grad():
            for batch in batches[:evaluation_batches]:
                model(batch, labels=batch).loss.item()
        model.train()
        for batch in batches[:micro_batches]:
            (model(batch, labels=batch).loss / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()

    train(1, 0)
    return Workload(train, _torch_state_bytes(model, optimizer))


def mlp(layers, width, rows, micro_batches, updates=1, on_device=False):
    """Residual layers with Adam and accumulation."""
    import torch
    from torch import nn

    device, device_peak = _test_device() if on_device else ("cpu", lambda: 0)
    torch.set_num_threads(1)  # idle threads spin, and would add their CPU time to each stretch of Python
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    model = nn.ModuleList(blocks).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    x = torch.randn(rows, width).to(device)

    def loss():
        hidden = x
        for block in model:
            hidden = hidden + block(hidden)
        return hidden.square().mean()

    def train(updates=updates, micro_batches=micro_batches):
        for _ in range(updates):
            for _ in range(micro_batches):
                (loss() / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(1, 1)
    return Workload(train, _torch_state_bytes(model, optimizer), device_peak)


def unet(pixels, batch, evaluation_batches=0):
    """Two steps of Keras's `fit`, after an `evaluate`."""
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    model = _unet_model(pixels)
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    random, count = np.random.default_rng(0), batch * max(2, evaluation_batches)
    x, y = random.random((count, pixels, pixels, 3), np.float32), random.integers(3, size=(count, pixels, pixels))

    def train(steps=2, evaluation_batches=evaluation_batches):
        if rows := batch * evaluation_batches:
            model.evaluate(x[:rows], y[:rows], batch_size=batch, verbose=0)
        model.fit(x[: batch * steps], y[: batch * steps], batch_size=batch, verbose=0)

    train(1, 0)
    return Workload(train, sum(each.numpy().nbytes for each in (*model.weights, *model.optimizer.variables)))


def _unet_model(pixels):
    import keras
    from keras import layers

    def block(x, filters):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)))
        return x

    x = image = keras.Input((pixels, pixels, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for skip in reversed(skips):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(3, 1)(x))


def _torch_state_bytes(model, optimizer):
    slots = (tensor for state in optimizer.state.values() for tensor in state.values())
    return sum(tensor.nbytes for tensor in (*model.parameters(), *slots))


def _test_device():
    """The name of the tests' PyTorch device, and a function that gives the most bytes that it has held."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import torch
    from support.device import DEVICE

    return DEVICE, torch.accelerator.max_memory_allocated
