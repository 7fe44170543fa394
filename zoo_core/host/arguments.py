"""Checks on the numbers that callers pass."""

import operator

from zoo_core.errors import ZooError

_LARGEST_SEED = 2**63 - 1


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError as error:
        raise ZooError(f"{name} must be a whole number, not {value!r}") from error
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ZooError(f"{name} must be {wanted}, not {number}")
    return number


def checked_seed(seed: object) -> int:
    return whole_number("seed", seed, 0, _LARGEST_SEED)
