"""What a plugin's heavy hooks are written with. Layers are in `zoo_core.layers`."""

from zoo_core.plugin.cache import Cache
from zoo_core.plugin.chat import Channels, ChatFormat
from zoo_core.plugin.config import Count, DecoderConfig, GroupedQueryConfig, Size, Spec
from zoo_core.plugin.kernel import Kernel
from zoo_core.plugin.launcher import Launcher
from zoo_core.plugin.layout import Checkpoint, Layout, Part, Storage, Stored, matrix, scale, skipped
from zoo_core.plugin.quantization import QuantConfig, StoredTypes
from zoo_core.plugin.ranks import Ranks
from zoo_core.plugin.rope import Rope, RopeSettings
from zoo_core.plugin.runner import Runner, Stage
from zoo_core.plugin.step import PAGE_SIZE, Chunk, Step, Tensors
from zoo_core.reference import Reference

__all__ = [
    "PAGE_SIZE",
    "Cache",
    "Channels",
    "ChatFormat",
    "Checkpoint",
    "Chunk",
    "Count",
    "DecoderConfig",
    "GroupedQueryConfig",
    "Kernel",
    "Launcher",
    "Layout",
    "Part",
    "QuantConfig",
    "Ranks",
    "Reference",
    "Rope",
    "RopeSettings",
    "Runner",
    "Size",
    "Spec",
    "Stage",
    "Step",
    "Storage",
    "Stored",
    "StoredTypes",
    "Tensors",
    "matrix",
    "scale",
    "skipped",
]
