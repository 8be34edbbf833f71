"""Healthy: a causal transformer with padding, tied embeddings and dropout."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "1.layers.0.self_attn.in_proj_weight": "flowing"}}


def build():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.ModuleList([nn.Embedding(20, 8, padding_idx=0), nn.TransformerEncoder(layer, 2)])
    tokens = torch.randint(1, 20, (3, 6))
    tokens[0, 4:] = 0

    def step():
        causal = torch.ones(6, 6, dtype=torch.bool).triu(1)
        h = model[1](model[0](tokens), mask=causal, src_key_padding_mask=tokens == 0)
        return F.cross_entropy((h @ model[0].weight.T)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    return step, (), {"wrt": model}
