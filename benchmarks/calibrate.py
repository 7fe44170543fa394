"""How far is transformers' own BF16 from its FP32, stage by stage? The limits rest on it."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import zoo_core
from zoo_core.ascend.platforms import Emu
from zoo_core.reference.quantized import through_int8
from zoo_core.runtime.build import Build
from zoo_core.runtime.source import resolve
from zoo_core.validation.metrics import relative_l2
from zoo_core.validation.setup import Settings, prepared

CASES = [("qwen3-0.6b", None), ("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct")]


def _int8_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (through_int8(x.float()) @ weight.T).to(x.dtype)


def stage_errors(folder: Path, sequences: list[list[int]], int8: bool) -> dict[str, float]:
    """The worst row of what each kind of stage adds, when it is fed FP32's input."""
    exact: Any
    rounded: Any
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
        for dtype in (torch.float32, torch.bfloat16)
    )
    for module in (*exact.base_model.modules(), *rounded.base_model.modules()):
        if int8 and isinstance(module, torch.nn.Linear):
            product = partial(_int8_product, weight=through_int8(module.weight.float()))
            module.forward = product  # type: ignore[method-assign]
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


def limits() -> None:
    settings = Settings(Build(), None, None, None, None, seed=0)
    for model, weights in CASES:
        for method in (None, "w8a8"):
            with prepared(resolve(model, weights), Emu(), settings) as run:
                theirs = stage_errors(run.folder, run.workload.sequences, bool(method))
            checks = zoo_core.validate(model, weights, quantization=method).checks
            for stage, error in zip(("attention", "mlp"), theirs.values(), strict=True):
                ours = max(check.error for check in checks if check.stage == stage)
                case = f"{model}, {method or 'BF16'}, {stage}"
                print(f"{case}: transformers {error:.3f}, zoo {ours:.3f}")
