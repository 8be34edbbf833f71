"""Which tensors the log keeps, so that a check's memory follows one step and not the length of the run.

holds.py       what a backend supplies: how to measure a value, drop it and compute it again
keeper.py      what is let go, and when
histograms.py  which of those values leave a histogram
recall.py      getting values back, by running their ops again

A small run keeps everything. Past a budget the run turns *lean*: each large value is measured and let go at once,
except for the *anchors*, which no op can give again: data, weights and the results of stops. Anchors stay for the few
passes that differ from all before them, so these passes can be computed again, and that costs no activations.
"""
