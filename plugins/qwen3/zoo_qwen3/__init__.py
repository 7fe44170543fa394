"""Qwen3 for zoo. `zoo list` imports this, so it imports neither torch nor pypto."""

from zoo_core import Family, FamilyHooks
from zoo_qwen3.published import MODELS

hooks = FamilyHooks(
    Family(
        model_types=["qwen3", "qwen3_moe"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_qwen3.chat:FORMAT",
    ),
    model="zoo_qwen3.model:decoder",
    reference="zoo_qwen3.reference:reference",
)
