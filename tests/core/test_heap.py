"""A search of the heap leaves other threads as they are."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from gradviz.record.cpython.heap import instances_of


class Model:
    pass


class Encoder(Model):
    pass


def test_a_thread_that_builds_tuples_survives_a_search():
    """A data loader's thread would die of a SystemError, and the training wait for its batch for ever."""
    encoder, interval = Encoder(), sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(lambda: [tuple(time.sleep(0) for _ in range(2)) for _ in range(50)])
        sys.setswitchinterval(1e-5)
        try:
            while not loader.done():
                assert instances_of(Model) == [encoder]
        finally:
            sys.setswitchinterval(interval)
    assert loader.result() == [(None, None)] * 50
