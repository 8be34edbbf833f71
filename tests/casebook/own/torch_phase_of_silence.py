"""The phase of a spectrogram with silent frames."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"gain": "nonfinite"}}


def build():
    torch.manual_seed(0)
    gain, wave = nn.Parameter(torch.ones(64)), torch.cat([torch.zeros(32), torch.randn(32)])

    def loss():
        spectrum = torch.stft(gain * wave, 16, window=torch.hann_window(16), return_complex=True)
        magnitude = (spectrum.real**2 + spectrum.imag**2) ** 0.5  # culprit
        return magnitude.mean()

    return loss, (), {"wrt": {"gain": gain}}
