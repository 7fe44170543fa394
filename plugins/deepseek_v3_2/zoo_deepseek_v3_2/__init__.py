"""DeepSeek V3.2 for zoo. `zoo list` imports this, so it imports neither torch nor pypto."""

from zoo_core import Family, FamilyHooks
from zoo_deepseek_v3_2.published import MODELS

hooks = FamilyHooks(
    Family(
        model_types=["deepseek_v32"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_deepseek_v3_2.chat:FORMAT",
    ),
    model="zoo_deepseek_v3_2.model:decoder",
    reference="zoo_deepseek_v3_2.reference:reference",
)
