"""How far is transformers' own BF16 from its FP32, stage by stage? The BF16 limit rests on it.

Usage: python benchmarks/calibrate.py [MODEL [WEIGHTS]]
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from zoo_core.build import Build
from zoo_core.platforms import Emu
from zoo_core.source import resolve
from zoo_core.validation.metrics import relative_l2
from zoo_core.validation.setup import Settings, prepared


def stage_errors(folder: Path, sequences: list[list[int]]) -> dict[str, float]:
    """The worst row of what each kind of stage adds, when it is fed FP32's input."""
    exact: Any
    rounded: Any
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
        for dtype in (torch.float32, torch.bfloat16)
    )
    seen: dict[str, torch.Tensor] = {}
    worst: dict[str, float] = defaultdict(float)

    def pair(number: int, norm: str, block: str) -> None:
        first, second = (model.base_model.layers[number] for model in (exact, rounded))
        key = f"{number}.{block}"

        def added(output: Any) -> torch.Tensor:
            return torch.as_tensor(output[0] if isinstance(output, tuple) else output)[0].float()

        def judge(_: object, inputs: object, output: Any) -> None:
            error = relative_l2(added(output), seen[f"{key}.added"]).max()
            worst[block] = max(worst[block], float(error))

        getattr(first, norm).register_forward_pre_hook(lambda _, x: seen.update({key: x[0]}))
        getattr(first, block).register_forward_hook(
            lambda _, x, output: seen.update({f"{key}.added": added(output)})
        )
        getattr(second, norm).register_forward_pre_hook(lambda _, x: seen[key].bfloat16())
        getattr(second, block).register_forward_hook(judge)

    for number in range(exact.config.num_hidden_layers):
        pair(number, "input_layernorm", "self_attn")
        pair(number, "post_attention_layernorm", "mlp")
    with torch.no_grad():
        for tokens in sequences:
            for model in (exact, rounded):
                model.base_model(torch.tensor([tokens]), use_cache=False)
    return dict(worst)


def main(model: str = "qwen3-0.6b", weights: str | None = None) -> None:
    settings = Settings(Build(), None, None, None, None, seed=0)
    with prepared(resolve(model, weights), Emu(), settings) as run:
        for block, error in stage_errors(run.folder, run.workload.sequences).items():
            print(f"{model}: {block} {error:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
