"""Trains a small transformer for watch_forms.py. After each step it prints its CPU time, and waits for its turn."""

import contextlib
import sys
import time
from functools import partial

import numpy as np

FORM, STEPS, BATCH = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
LAYERS, WIDTH, LENGTH = (1, 16, 8) if "--small" in sys.argv else (4, 256, 128)
WORDS = 1000
IS_WATCHED = "--watched" in sys.argv


class Turns:
    def __init__(self):
        self.wait()

    def wait(self):
        sys.stdin.readline()
        self.start = time.process_time()

    def end_step(self, *_, **__):
        print(f"\nseconds {time.process_time() - self.start}", flush=True)
        self.wait()


def watched(target, otherwise):
    if not IS_WATCHED:
        return otherwise
    import gradviz

    return gradviz.watch(target)


def gpt():
    """The model, its optimizer, and the rows of all batches."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=LAYERS, n_embd=WIDTH, n_head=4, n_positions=LENGTH, vocab_size=WORDS, bos_token_id=0, eos_token_id=0
    )
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(config).train()
    return model, torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(WORDS, (STEPS * BATCH, LENGTH))


def torch_loop(turns, is_compiled=False):
    import torch

    model, optimizer, rows = gpt()
    model = torch.compile(model, backend="aot_eager") if is_compiled else model  # which needs no C++ compiler

    def train_step(tokens):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    step = watched(train_step, train_step)
    for tokens in rows.split(BATCH):
        step(tokens)
        turns.end_step()


def resnet_loop(turns):
    """ResNet50 has many modules, and many weights for the time that a step takes."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=WORDS)).train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    side = 64 if "--small" in sys.argv else 224
    images, labels = torch.randn(BATCH, 3, side, side), torch.randint(WORDS, (BATCH,))
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()
        turns.end_step()


def lightning_fit(turns):
    import logging

    import lightning
    import torch

    logging.disable(logging.INFO)
    model, optimizer, rows = gpt()

    class Module(lightning.LightningModule):
        on_train_batch_end = turns.end_step

        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, tokens, index):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, accelerator="cpu", barebones=True)
    with watched(trainer, contextlib.nullcontext()):
        trainer.fit(Module(), torch.utils.data.DataLoader(rows, BATCH))


def transformers_train(turns):
    import transformers

    model, optimizer, rows = gpt()

    class InTurns(transformers.TrainerCallback):
        on_step_end = turns.end_step

    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=BATCH, max_steps=STEPS, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[InTurns]
    )
    with watched(trainer, contextlib.nullcontext()):
        trainer.train()


def token_rows():
    """The inputs and the targets of all batches."""
    rows = np.random.default_rng(0).integers(WORDS, size=(STEPS * BATCH, LENGTH + 1), dtype=np.int32)
    return rows[:, :-1], rows[:, 1:]


def token_batches():
    return zip(*(np.split(rows, STEPS) for rows in token_rows()), strict=True)


def keras_transformer():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(LAYERS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(WORDS)(x))
    model.compile(keras.optimizers.AdamW(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def keras_fit(turns):
    import keras

    model = keras_transformer()
    in_turns = keras.callbacks.LambdaCallback(on_train_batch_end=turns.end_step)
    with watched(model, contextlib.nullcontext()):
        model.fit(*token_rows(), BATCH, callbacks=[in_turns], verbose=0)


def keras_resnet():
    """ResNet50 has many weights for its work, so keeping them costs most. It comes with its batches."""
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None, input_shape=(128, 128, 3), classes=10)
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy())
    images = np.random.default_rng(0).random((BATCH, 128, 128, 3), np.float32)
    return model, [(images, np.arange(BATCH) % 10)] * STEPS


def tensorflow_loop(turns, workload=lambda: (keras_transformer(), token_batches()), is_compiled=True):
    """Under --watched the first step runs plainly, so that the watcher meets a function that was traced before."""
    import tensorflow as tf

    model, batches = workload()

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = tf.function(train_step) if is_compiled else train_step
    later_step = watched(step, step)
    for x, y in batches:
        float(step(x, y))
        step = later_step
        turns.end_step()


def jax_loop(turns, returns_loss=True):
    import flax.linen as nn
    import jax
    import optax

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, mask = nn.Embed(WORDS, WIDTH)(tokens), nn.make_causal_mask(tokens)
            for _ in range(LAYERS):
                x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=mask)
                x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
            return nn.Dense(WORDS)(nn.LayerNorm()(x))

    model, optimizer = Transformer(), optax.adamw(1e-4)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((BATCH, LENGTH), np.int32))
    moments = optimizer.init(params)

    def loss_of(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, moments, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(params, x, y)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss if returns_loss else None

    for x, y in token_batches():
        params, moments, _ = jax.block_until_ready(train_step(params, moments, x, y))
        turns.end_step()


def paddle_loop(turns):
    import paddle
    from paddle import nn

    paddle.seed(0)
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0), LAYERS)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    for batch in token_batches():
        x, y = (paddle.to_tensor(rows, "int64") for rows in batch)
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()
        turns.end_step()


FORMS = {
    "torch": torch_loop,
    "torch-compiled": partial(torch_loop, is_compiled=True),
    "torch-resnet": resnet_loop,
    "lightning": lightning_fit,
    "transformers": transformers_train,
    "keras": keras_fit,
    "tensorflow": tensorflow_loop,
    "resnet": partial(tensorflow_loop, workload=keras_resnet),
    "eager": partial(tensorflow_loop, is_compiled=False),
    "jax": jax_loop,
    "jax-without-loss": partial(jax_loop, returns_loss=False),
    "paddle": paddle_loop,
}

if __name__ == "__main__":
    FORMS[FORM](Turns())
