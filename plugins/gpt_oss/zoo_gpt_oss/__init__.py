"""gpt-oss for zoo. The entry point names this package, so it holds the hooks."""

from zoo_core import Family, FamilyHooks
from zoo_gpt_oss.published import MODELS

hooks = FamilyHooks(
    Family(
        model_types=["gpt_oss"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_gpt_oss.chat:FORMAT",
    ),
    model="zoo_gpt_oss.model:decoder",
    reference="zoo_gpt_oss.reference:reference",
)
