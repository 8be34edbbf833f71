"""What stands in for the recorder under a JAX whose private names are not the expected ones."""

from __future__ import annotations

from typing import NoReturn

import jax

from gradviz.errors import WrongStateError


class UnsupportedRecorder:
    def __init__(self, missing: str) -> None:
        self._missing = missing

    def __enter__(self) -> None:
        """Nothing can be patched."""

    def __exit__(self, *exception: object) -> None:
        """Nothing was patched."""

    def interest(self, result: object) -> int:
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree_util.tree_leaves(result))

    def finish(self, result: object, error: BaseException | None) -> NoReturn:
        raise WrongStateError(f"gradviz cannot record JAX {jax.__version__} ({self._missing}): install JAX 0.10.")
