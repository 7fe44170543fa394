"""A guard on the simulated cycles of every kind of kernel, in both directions.

The measure is deterministic. After a deliberate change, record the new figures and read their diff:
ZOO_RECORD_CYCLES=1 pytest tests/runner/profiling/test_cycles.py
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from support.checkpoints import TINY_QWEN3
from support.deepseek import TINY_V4, TINY_V32

from zoo_ascend.graph.adapter.history import INSTALLED
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.kernels import profile_calls

RECORDED = Path(__file__).parents[2] / "data/cycles.json"
# The estimate of a small kernel is mostly its launch, which would hide a change in these.
GUARDED = ("model_cycles", "memory_cycles", "stitches")
WIDER = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
TINY_QWEN3_5 = {
    **TINY_QWEN3,
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MODELS = [
    ("qwen3-0.6b", TINY_QWEN3 | WIDER, Build()),
    ("deepseek-v3.2", TINY_V32, Build()),
    ("deepseek-v3.2", TINY_V32, Build(quantization="w8a8")),
    ("deepseek-v4-flash", TINY_V4, Build()),
    ("qwen3.5-4b", TINY_QWEN3_5, Build()),
]


def one_launch_of_each_kind():
    """A kind is a function that builds kernels, with INT8 operands or without."""
    kinds = {}
    for name, config, build in MODELS:
        network = dry_network(replace(resolve(name), config=config), build, routed=True)
        for stage, batch, context in [("decode", 4, 300), ("prefill", 1, 130)]:
            step = DryStep(network, stage, batch, context)
            layers = [step.layer(first) for first, *_ in network.layers_by_kind().values()]
            for launches in (step.embedding, *layers, step.head(batch)):
                for _, call in launches:
                    module = Path(call.signature.source).stem
                    int8 = " int8" if any(t.dtype.itemsize == 1 for t in call.tensors) else ""
                    kinds.setdefault(f"{module}.{call.signature.name}{int8}", call)
        if name == "qwen3-0.6b":
            fused = DryStep(network, "decode", 4, 300, fused=True).layer(0)
            kinds |= {f"fused {stage}": call for stage, call in fused}
    return dict(sorted(kinds.items()))


@pytest.mark.skipif(INSTALLED != "9.0", reason="the cycles are those of 0.2.0's compiler")
def test_no_kind_of_kernel_changes_its_cycles_by_more_than_2_percent():
    profiles = profile_calls(list(one_launch_of_each_kind().items()))
    now = {p.name: [getattr(p, field) for field in GUARDED] for p in profiles}
    if os.environ.get("ZOO_RECORD_CYCLES"):
        rows = ",\n".join(f"  {json.dumps(name)}: {figures}" for name, figures in now.items())
        RECORDED.write_text(f"{{\n{rows}\n}}\n")
    recorded = json.loads(RECORDED.read_text())
    assert now == {name: pytest.approx(figures, rel=0.02) for name, figures in recorded.items()}
