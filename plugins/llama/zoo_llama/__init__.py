"""Llama for zoo. `zoo list` imports this, so it imports neither torch nor pypto."""

from zoo_core import Family, FamilyHooks
from zoo_llama.published import MODELS

hooks = FamilyHooks(
    Family(model_types=["llama"], models=MODELS, supports=["w8a8", "tensor-parallel"]),
    model="zoo_llama.model:decoder",
    reference="zoo_llama.reference:reference",
)
