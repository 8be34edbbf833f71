"""Healthy: a padded embedding, a masked transformer layer with dropout, and a two-way LSTM."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {}}


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(12, 8, padding_idx=0), nn.TransformerEncoderLayer(8, 2, 16)
        self.lstm, self.out = nn.LSTM(8, 4, direction="bidirect"), nn.Linear(8, 3)

    def forward(self, tokens):
        hidden = self.encoder(self.embed(tokens), (tokens != 0).unsqueeze([1, 2]))
        return self.out(self.lstm(hidden)[0])


def build():
    paddle.seed(0)
    tagger, tokens = Tagger(), paddle.to_tensor([[3, 5, 7, 0], [2, 9, 0, 0]])
    labels = paddle.to_tensor([[0, 1, 2, -100], [1, 1, -100, -100]])
    return lambda: F.cross_entropy(tagger(tokens), labels), (), {}
