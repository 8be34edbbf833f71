"""Having small programs let their tensors go, and counting what stays alive."""

import weakref

from support.witness import Witness

from gradviz.record.keeping import keeper


def turn_lean(monkeypatch):
    """From now on every run is lean from its first op, and only scalars count as small."""
    monkeypatch.setattr(keeper, "BUDGET", 0)
    monkeypatch.setattr(keeper, "DEVICE_BUDGET", 0)
    monkeypatch.setattr(keeper, "SMALL", 8)


class Census:
    """Counts the storages of the PyTorch tensors that it is shown, for as long as anyone holds them."""

    def __init__(self):
        self._storages, self._counts = Witness(), Witness()

    @property
    def peak(self):
        return max(self._counts, default=0)

    def alive(self):
        return sum(storage() is not None for storage in self._storages)

    def __call__(self, tensor):
        self._storages.append(weakref.ref(tensor.untyped_storage()))
        self._counts.append(self.alive())
        return tensor

    def peak_of(self, run):
        """The most that were alive at once during a call, and its result."""
        self._storages.clear()
        self._counts.clear()
        result = run()
        return self.peak, result
