from zoo_core import Family, FamilyHooks
from zoo_gpt2.published import MODELS

hooks = FamilyHooks(
    Family(model_types=["gpt2"], models=MODELS, supports=["tensor-parallel"]),
    model="zoo_gpt2.model:decoder",
    reference="zoo_gpt2.reference:reference",
)
