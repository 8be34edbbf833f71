"""What the walk must know of an object's class.

Classes are named by their top package and their own name, so that nothing is imported to ask, and it does not matter in
which private module a library keeps them.
"""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

from gradviz.record.source.ownership import OPAQUE_PACKAGES, is_users_class, module_of


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Like the classes of `OPAQUE_PACKAGES`. So are the standard library's, but for the modules of `_PLAIN_MODULES`.
_OPAQUE_CLASSES = _set_of("""
    tensorflow.Function tensorflow.ConcreteFunction tensorflow.BaseSession tensorflow.DatasetV2 tensorflow.Variable
    tensorflow.StrategyBase tensorflow.GradientTape tensorflow.SummaryWriter tensorflow.Context
    tensorflow.StrategyExtendedV2 tensorflow.CollectiveKeys
    paddle.StaticFunction paddle.Executor paddle.Program torch.SummaryWriter builtins.builtin_function_or_method
""")
_PLAIN_MODULES = _set_of("""
    builtins abc argparse collections collections.abc contextlib csv types typing unittest.case
""")
_PLAIN_NATIVE_BASES = (object, dict, OrderedDict, list, tuple, set, deque, bytearray, SimpleNamespace, Random.__base__)
_VARIABLES = _set_of("""
    torch.Parameter tensorflow.Variable keras.Variable flax.Variable paddle.EagerParamBase pytensor.SharedVariable
""")
_OPTIMIZERS = _set_of("""
    torch.Optimizer keras.BaseOptimizer tf_keras._BaseOptimizer tf_keras.OptimizerV2 paddle.Optimizer
""")
_ARRAYS = _set_of("""
    numpy.ndarray torch.Tensor tensorflow.EagerTensor jaxlib.ArrayImpl paddle.Tensor
""")
# How a random generator's state is read and written: by two methods, or as one attribute.
_GENERATORS: dict[str, tuple[str, ...]] = {
    "random.Random": ("getstate", "setstate"),
    "numpy.RandomState": ("__getstate__", "__setstate__"),
    "numpy.BitGenerator": ("state",),
    "torch.Generator": ("get_state", "set_state"),
}
# A Keras layer lists the models that it is wired into. One that the checked code makes must stay in that list.
_KERAS_WIRING = frozenset({"_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value", "_outbound_nodes_value"})


@dataclass(frozen=True, slots=True)
class Kind:
    names: frozenset[str]  # of the class and its bases, as in "torch.Module"
    is_plain: bool  # its attributes and items are all of its state, so it can be put back
    is_iterator: bool
    is_variable: bool
    is_optimizer: bool
    is_array: bool
    stays_built: bool  # what it makes on first use is not put back
    generator_state: tuple[str, ...]
    slots: tuple[MemberDescriptorType, ...]
    has_attributes: bool
    is_proxy: bool  # a native wrapper around `__wrapped__`
    left_alone: frozenset[str]  # attributes whose values are not entered


@lru_cache(maxsize=4096)
def _kind_by_identity(key: _Identity) -> Kind:
    cls = key.cls
    bases = cls.__mro__
    names = frozenset(f"{module_of(base).partition('.')[0]}.{base.__name__}" for base in bases)
    is_iterator = any("__next__" in vars(base) for base in bases)
    # A library's iterator, such as a data loader's, counts what a generator or a worker has done.
    is_opaque = any(map(_is_opaque, bases)) or names & _OPAQUE_CLASSES or (is_iterator and not is_users_class(cls))
    slots = (each for base in bases if "__slots__" in vars(base) for each in vars(base).values())
    return Kind(
        names=names,
        is_plain=not is_opaque,
        is_iterator=is_iterator,
        is_variable=bool(names & _VARIABLES),
        is_optimizer=bool(names & _OPTIMIZERS),
        is_array=bool(names & _ARRAYS),
        stays_built=not names & {"keras.Metric", "keras.Loss"},
        generator_state=() if "random.SystemRandom" in names else _generator_state(names),
        slots=tuple(each for each in slots if type(each) is MemberDescriptorType),
        has_attributes=bool(cls.__dictoffset__),
        is_proxy=any(type(vars(base).get("__wrapped__")) is GetSetDescriptorType for base in bases),
        left_alone=_KERAS_WIRING if names & {"keras.Operation", "tf_keras.Layer"} else frozenset(),
    )


class _Identity:
    """A class as a key, since a metaclass may refuse a hash."""

    __slots__ = ("cls",)

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __hash__(self) -> int:
        return id(self.cls)

    def __eq__(self, other: Any) -> bool:
        return self.cls is other.cls


def kind_of(thing: object) -> Kind:
    """Classify an object by its type, since `isinstance` would wake a lazy module through its `__class__`."""
    return _kind_by_identity(_Identity(type(thing)))


def is_unbuilt(attributes: dict[str, Any]) -> bool:
    """Whether they are those of a layer or an optimizer that will make its variables when it is first used."""
    is_keras = "_tracker" in attributes or "_trainable_weights" in attributes
    return (is_keras and attributes.get("built") is False) or "_initialize_hook" in attributes


def _generator_state(names: frozenset[str]) -> tuple[str, ...]:
    return next((state for name, state in _GENERATORS.items() if name in names), ())


def _is_opaque(base: type) -> bool:
    if any(base is plain for plain in _PLAIN_NATIVE_BASES):
        return False
    module = module_of(base)
    package = module.partition(".")[0]
    is_native = type(vars(base).get("__new__")) is BuiltinFunctionType
    is_standard = package in sys.stdlib_module_names and module not in _PLAIN_MODULES
    return is_native or is_standard or package in OPAQUE_PACKAGES
