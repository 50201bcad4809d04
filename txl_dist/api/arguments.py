"""Checks a function's arguments against its annotations, as a command's parser would."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from pydantic import ValidationError, validate_call

from txl_dist.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")


def checked_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that turns a wrong argument, also among `**options`, into a `UserError`."""
    validated = validate_call(function)

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return validated(*arguments, **keywords)
        except ValidationError as error:
            first = error.errors()[0]
            place = first["loc"][0]
            name = place if isinstance(place, str) else f"argument {place + 1}"
            raise UserError(f"{name} of {function.__name__}(): {first['msg']}.") from None

    return call
