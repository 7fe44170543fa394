"""The first release had its blocks in this package, and its plugins still import them from here."""

from collections.abc import Callable


def forwarding(module: str, *names: str) -> Callable[[str], object]:
    """A module's `__getattr__`. The blocks are built on the layers, so they are imported on use."""

    def find(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from zoo_core.layers import compat

        return getattr(compat, name)

    return find
