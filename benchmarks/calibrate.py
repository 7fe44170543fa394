"""How far is transformers' own BF16 from its FP32, stage by stage? The fixed limits rest on it."""

import torch

import zoo_core
from zoo_ascend.platforms import Emu
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.validation.cases import setup
from zoo_runner.validation.cases.settings import Settings
from zoo_runner.validation.expected.noise import Noise
from zoo_runner.validation.judging.metrics import relative_l2

CASES = [("qwen3-0.6b", None), ("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct")]
STAGES = ("attention", "mlp")


def noise_by_stage(model: str, weights: str | None, quantization: str | None) -> dict[str, float]:
    """The worst row of what each kind of stage adds, as a validation measures it."""
    source, settings = resolve(model, weights), Settings(Build(quantization=quantization))
    whole = Network(source.plugin, source.config, settings.build, Emu())
    network, layers = setup.reduced_network(source, whole, settings)
    with setup.model_case(source, network, layers, setup.USUAL_SHAPE, settings) as case:
        exact = case.fresh_reference()
        rounded = Noise(case.run_transformers, exact, torch.bfloat16).stage_by_stage

    def worst(layer: int, stage: str) -> float:
        assert rounded
        given = exact.input_of(layer, stage)
        added = (side.layers[layer][stage].output - given for side in (rounded, exact))
        return float(relative_l2(*added).max())

    return {stage: max(worst(layer, stage) for layer in range(layers)) for stage in STAGES}


def limits() -> None:
    for method in (None, "w8a8"):
        for model, weights in CASES:
            checks = zoo_core.validate(model, weights, quantization=method, prompt_len=520).checks
            for stage, theirs in noise_by_stage(model, weights, method).items():
                ours = max(check.error for check in checks if check.stage == stage)
                case = f"{model}, {method or 'bf16'}, {stage}"
                print(f"{case}: transformers {theirs:.3f}, zoo {ours:.3f}")
