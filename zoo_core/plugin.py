"""What a plugin's heavy hooks are written with. Kernels and layers are in `zoo_core.ops`."""

from zoo_core.checkpoint.config import Count, DecoderConfig, GroupedQueryConfig, Size, Spec
from zoo_core.checkpoint.layout import Layout, Part, Stored, matrix, scale, skipped
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.checkpoint.rope import Rope, RopeSettings
from zoo_core.graph.call import Kernel
from zoo_core.ranks import Ranks
from zoo_core.reference import Reference
from zoo_core.runner import Runner, Stage
from zoo_core.step import PAGE_SIZE, Cache, Launcher, Step, Tensors

__all__ = [
    "PAGE_SIZE",
    "Cache",
    "Checkpoint",
    "Count",
    "DecoderConfig",
    "GroupedQueryConfig",
    "Kernel",
    "Launcher",
    "Layout",
    "Part",
    "Ranks",
    "Reference",
    "Rope",
    "RopeSettings",
    "Runner",
    "Size",
    "Spec",
    "Stage",
    "Step",
    "Stored",
    "Tensors",
    "matrix",
    "scale",
    "skipped",
]
