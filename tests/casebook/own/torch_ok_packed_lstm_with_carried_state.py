"""Healthy: packed sequences, tied embeddings, a padding row, and a state that is detached between steps."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"embed.weight": "flowing", "rnn.weight_hh_l0": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(9, 6, padding_idx=0), "rnn": nn.LSTM(6, 6, 2, dropout=0.1, batch_first=True)})
    optimizer, lengths = torch.optim.RMSprop(model.parameters()), torch.tensor([40, 25, 31])

    def train(batches):
        state = None
        for tokens in batches:
            packed = nn.utils.rnn.pack_padded_sequence(model.embed(tokens), lengths, True, enforce_sorted=False)
            out, state = model.rnn(packed, state)
            state = tuple(part.detach() for part in state)
            logits = nn.utils.rnn.pad_packed_sequence(out, True)[0] @ model.embed.weight.T
            optimizer.zero_grad()
            F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], ignore_index=0).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()

    return train, (torch.randint(9, (4, 3, 40)),), {"wrt": model}
