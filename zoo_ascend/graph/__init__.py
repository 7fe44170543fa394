"""PyPTO in a child process, and the typed graph that comes back from it."""

from zoo_ascend.graph import adapter  # noqa: F401  (it imports pypto, without side effects)
