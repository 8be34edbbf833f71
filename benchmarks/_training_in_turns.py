"""Trains a small transformer for watch_forms.py. After each step it prints its CPU time, and waits for its turn."""

import contextlib
import sys
import time

FORM, STEPS = sys.argv[1], int(sys.argv[2])
LAYERS, WIDTH, LENGTH = (1, 16, 8) if "--small" in sys.argv else (4, 256, 128)
BATCH, WORDS = 8, 1000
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


def own_loop(turns):
    import torch

    model, optimizer, rows = gpt()

    def train_step(tokens):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    step = watched(train_step, train_step)
    for tokens in rows.split(BATCH):
        step(tokens)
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


def keras_fit(turns):
    import keras
    import numpy as np
    from keras import layers

    keras.utils.set_random_seed(0)
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(LAYERS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(WORDS)(x))
    model.compile(keras.optimizers.AdamW(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rows = np.random.randint(WORDS, size=(STEPS * BATCH, LENGTH + 1))
    in_turns = keras.callbacks.LambdaCallback(on_train_batch_end=turns.end_step)
    with watched(model, contextlib.nullcontext()):
        model.fit(rows[:, :-1], rows[:, 1:], BATCH, callbacks=[in_turns], verbose=0)


FORMS = {
    "step": own_loop,
    "loop": own_loop,
    "lightning": lightning_fit,
    "transformers": transformers_train,
    "keras": keras_fit,
}

if __name__ == "__main__":
    FORMS[FORM](Turns())
