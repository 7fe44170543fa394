"""Start an engine, if its model fits."""

from zoo_ascend.platforms import Platform
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.memory import Memory
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.build import Build
from zoo_runner.execution.source import Source


def start_engine(
    source: Source, build: Build, platform: Platform, enforce_eager: bool = False
) -> Engine:
    network = new_network(source.plugin, source.config, build, platform)
    Memory(network).require_weights(f"holding {source.name} in {build.quantization or build.dtype}")
    try:
        return Engine(network, source.folder(network.layout), enforce_eager)
    except BaseException:
        network.close()
        raise
