"""DeepSeek V4 for zoo. `zoo list` imports this, so it imports neither torch nor pypto."""

from zoo_core import Family, FamilyHooks
from zoo_deepseek_v4.published import MODELS

hooks = FamilyHooks(
    Family(
        model_types=["deepseek_v4"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_deepseek_v4.chat:FORMAT",
    ),
    model="zoo_deepseek_v4.model:decoder",
    reference="zoo_deepseek_v4.reference:reference",
)
