"""Qwen3.5 for zoo. `zoo list` imports this, so it imports neither torch nor pypto."""

from zoo_core import Family, FamilyHooks
from zoo_qwen3_5.published import MODELS

hooks = FamilyHooks(
    Family(
        model_types=["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_qwen3_5.chat:FORMAT",
    ),
    model="zoo_qwen3_5.model:decoder",
    reference="zoo_qwen3_5.reference:reference",
)
