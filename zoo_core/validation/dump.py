"""The names that the `relaunch.py` of a stored dump imports."""

from zoo_runner.validation.diagnosis.dump import differences, read_dump

__all__ = ["differences", "read_dump"]
