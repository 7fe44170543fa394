"""Simulated cycles, at the shapes for which PyPTO's makers' kernels have figures, and at ours."""

from collections.abc import Iterable
from dataclasses import replace

from zoo_core.profiling.launches import DryStep, Launch, Phase, dry_network
from zoo_core.profiling.profiling import KernelProfile, Workload, profile_kernel, profile_step
from zoo_core.runtime.build import Build
from zoo_core.runtime.source import resolve

STEPS: list[tuple[str, Phase, int, int]] = [
    ("qwen3-14b", "decode", 16, 3328),
    ("qwen3-14b", "prefill", 1, 512),
    ("deepseek-v3.2", "decode", 16, 2048),
    ("deepseek-v4-flash", "decode", 16, 2048),
]


def show(title: str, kernels: list[KernelProfile]) -> None:
    estimate, floor, model = (
        sum(getattr(kernel, f"{kind}_cycles") for kernel in kernels)
        for kind in ("estimate", "floor", "model")
    )
    print(f"{title}: {estimate:,} ({estimate / floor:.2f} x {floor:,}); cost model {model:,}")
    for k in kernels:
        figures = f"{k.estimate_cycles:10,} {k.floor_cycles:10,} {k.model_cycles:10,}"
        print(f"  {k.name:20}{figures}  {k.bound}, {k.tasks} tasks, {k.edges} edges", flush=True)


def show_some(title: str, launches: Iterable[Launch], *starts: str) -> None:
    show(title, [profile_kernel(name, call) for name, call in launches if name.startswith(starts)])


def whole_step(model: str, stage: Phase, batch: int, context: int) -> None:
    network = dry_network(resolve(model), Build(), routed=True)
    profile = profile_step(network, Workload(model, stage, batch, context, "bfloat16"))
    for layer in profile.layers:
        show(f"{model}, {stage}, batch {batch}, context {context}, {layer.kind}", layer.kernels)
    print(f"  a whole step: {profile.step_cycles:,}")


def two_tokens_each(context: int, quantization: str | None = None) -> list[Launch]:
    network = dry_network(resolve("deepseek-v3.2"), Build(quantization=quantization), routed=True)
    return DryStep(network, "decode", 4, context, new=2).layer(0)


def mla_prolog() -> None:
    """As in the makers' kernel, only the query's up-projection is in INT8."""
    plain = [launch for launch in two_tokens_each(1024) if launch[0] != "q_up"]
    rounded = [launch for launch in two_tokens_each(1024, "w8a8") if launch[0].startswith("q_up")]
    show_some("MLA prolog", plain + rounded, "mla_", "q_up")


def indexer() -> None:
    show_some("Lightning indexer", two_tokens_each(8192), "index_scores", "top_keys")


def sparse_attention() -> None:
    show_some("Sparse attention", two_tokens_each(8192), "sparse_attention")


def delta_rule() -> None:
    source = resolve("qwen3.5-4b")
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    network = dry_network(replace(source, config={**source.config, **heads}), Build("float32"))
    launches = DryStep(network, "prefill", 2, 1024).layer(0)
    show_some("Gated delta rule", launches, "delta_sums", "delta_solve", "delta_scan")


def cycles() -> None:
    print("Simulated. Each kernel's estimate, floor and cost-model cycles.")
    for measure in (mla_prolog, indexer, sparse_attention, delta_rule):
        measure()
    for step in STEPS:
        whole_step(*step)
