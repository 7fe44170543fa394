"""Refuse weights or caches that cannot fit, before any are made."""

from zoo_core.errors import ZooError
from zoo_core.host.resources import require_memory
from zoo_runner.engine.parallel import ranks_on_this_host
from zoo_runner.execution.network import Network

WORKSPACE_BYTES = 1_250_000_000
"""The most that one launch should take through torch. benchmarks/races.py holds the listed models
to it, and a validation warns of any launch that takes more."""
_METADATA_BYTES = 40 * 35_000_000  # outside torch, for each of a server's compiled variants
PYPTO_BYTES = 2 * WORKSPACE_BYTES + _METADATA_BYTES
"""What a card keeps free for PyPTO. Captured graphs hold a workspace beside that of other steps."""


def room_on_the_card(network: Network) -> int:
    return max(network.platform.free_memory() - PYPTO_BYTES, 0)


def require_room(network: Network, size: int, doing: str, remedy: str) -> None:
    """`size` is what one rank takes. Ranks on a CPU share the host's memory."""
    platform = network.platform
    if not platform.is_card:
        require_memory(size * ranks_on_this_host(network.build.world_size), doing)
    elif size > room_on_the_card(network):
        free = platform.free_memory()
        raise ZooError(
            f"{doing} needs {size / 1e9:,.1f} GB on device {platform.device.index} of "
            f"{platform.name}, which has {free / 1e9:,.1f} GB free of "
            f"{platform.total_memory() / 1e9:,.1f} GB and keeps {PYPTO_BYTES / 1e9:,.1f} GB for "
            f"PyPTO's workspace: {remedy}"
        )
