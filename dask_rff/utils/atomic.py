"""Fitting methods that change their estimator wholly or not at all."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def atomic(method: Method) -> Method:
    """Run a method on a shallow copy of its estimator, and adopt the copy's state if it returns.

    An error or an interrupt then leaves the estimator as it was. The method must replace
    attributes, and never change their values in place.
    """

    @wraps(method)
    def run_on_copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        result = method(draft, *args, **kwargs)
        # One assignment, so that no interrupt and no other thread can see half of it.
        self.__dict__ = draft.__dict__
        return self if result is draft else result

    return cast(Method, run_on_copy)
