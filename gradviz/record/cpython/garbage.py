"""Freeing what only reference cycles keep alive."""

import gc


def collect_now() -> None:
    """Collect all garbage. The collector counts objects and not bytes, so a few large tensors would wait."""
    gc.collect()
