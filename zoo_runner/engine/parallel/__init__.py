"""One model on several devices. The first rank leads, and the others follow its commands."""

import os
from collections.abc import Mapping
from typing import Any

from zoo_ascend.platforms import Platform
from zoo_core.discovery.registry import Plugin
from zoo_runner.engine.parallel.follower import follow_if_launched
from zoo_runner.engine.parallel.lead import LeadGraphRunner, LeadNetwork
from zoo_runner.engine.parallel.link import launched_rank
from zoo_runner.execution.build import Build
from zoo_runner.execution.graph_runner import GraphRunner
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Worker

__all__ = ["follow_if_launched", "new_graph_runner", "new_network", "ranks_on_this_host"]


def ranks_on_this_host(count: int) -> int:
    return min(count, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if launched_rank() else count


def new_network(
    plugin: Plugin, config: Mapping[str, Any], build: Build, platform: Platform
) -> Network:
    kind = LeadNetwork if build.world_size > 1 else Network
    return kind(plugin, config, build, platform)


def new_graph_runner(worker: Worker) -> GraphRunner:
    kind = LeadGraphRunner if isinstance(worker.network, LeadNetwork) else GraphRunner
    return kind(worker)
