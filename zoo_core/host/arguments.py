"""Checks on the numbers that callers pass."""

import operator

from zoo_core.errors import ZooError

_LARGEST_SEED = 2**63 - 1


class ArgumentError(ZooError):
    """A bad value. The server reports its `name` as the request's parameter at fault."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError as error:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}", name) from error
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be {wanted}, not {number}", name)
    return number


def checked_seed(seed: object) -> int:
    return whole_number("seed", seed, 0, _LARGEST_SEED)
