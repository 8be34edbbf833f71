"""A watcher that the training passes by says so, once and as early as it can."""

import functools
import sys
import warnings

import pytest

import gradviz


def step(x=0):
    return x


@functools.wraps(step)
def decorated(x=0):
    return step(x)


class Stepper:
    def __call__(self, x=0):
        return x

    def method(self, x=0):
        return x


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    assert sys.getprofile() is None


@pytest.mark.parametrize("target", [step, decorated, functools.partial(step, x=1), Stepper(), Stepper().method])
def test_a_plain_call_is_noticed_at_once(target, said):
    with gradviz.watch(target):
        Stepper()(), Stepper().method()
        assert not said
        target()
        assert len(said) == 1 and sys.getprofile() is None
        target()
    (warning,) = said
    assert "called directly, so nothing is being watched" in str(warning.message)
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)


def test_a_late_or_native_call_is_noticed_when_the_block_ends(said):
    with gradviz.watch(step), gradviz.watch(abs):
        for number in range(100_000):
            abs(number)
        assert sys.getprofile() is None
        step()
        assert not said
    assert ["nothing was watched" in str(warning.message) for warning in said] == [True, True]


def test_calls_through_the_watcher_are_quiet(said):
    with gradviz.watch(step) as watcher:
        assert watcher(3) == 3 and sys.getprofile() is None
        step()
    assert not said


def test_an_exception_in_the_block_gets_no_warning(said):
    with pytest.raises(KeyError), gradviz.watch(step):
        raise KeyError
    assert not said


def generator():
    yield


async def coroutine():
    pass


@pytest.mark.parametrize("target", [generator, coroutine, Stepper])
def test_what_runs_no_step_when_called_is_refused(target):
    with pytest.raises(TypeError, match="cannot be watched: pass the function"):
        gradviz.watch(target)
