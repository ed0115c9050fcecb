"""A decorator that makes a method such as `fit` change its estimator fully or not at all.

The estimators and transformers of every family use it.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def atomic(method: Method) -> Method:
    """Run a method on a shallow copy of its estimator, and adopt the copy's state if it succeeds.

    An error or an interrupt then leaves the estimator as it was. Because the copy is shallow, the
    method must replace attributes, and never modify their values in place.
    """

    @wraps(method)
    def run_on_copy(self: object, *args: object, **kwargs: object) -> object:
        working_copy = object.__new__(type(self))
        working_copy.__dict__.update(self.__dict__)
        result = method(working_copy, *args, **kwargs)
        # This is a single assignment, so no interrupt and no other thread can see half of it.
        self.__dict__ = working_copy.__dict__
        # `fit` returns its estimator, which must be the user's and not the copy.
        return self if result is working_copy else result

    return cast(Method, run_on_copy)
