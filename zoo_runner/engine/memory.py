"""Refuse weights or caches that cannot fit, before any are made."""

from zoo_core.errors import ZooError
from zoo_core.host.resources import require_memory
from zoo_runner.engine.parallel import ranks_on_this_host
from zoo_runner.execution.network import Network


def require_room(network: Network, size: int, doing: str, remedy: str) -> None:
    """`size` is what one rank takes. Ranks on a CPU share the host's memory."""
    platform = network.platform
    if not platform.is_card:
        require_memory(size * ranks_on_this_host(network.build.world_size), doing)
    elif size > (free := platform.free_memory()):
        raise ZooError(
            f"{doing} needs {size / 1e9:,.1f} GB on device {platform.device.index} of "
            f"{platform.name}, which has {free / 1e9:,.1f} GB free of "
            f"{platform.total_memory() / 1e9:,.1f} GB: {remedy}"
        )
