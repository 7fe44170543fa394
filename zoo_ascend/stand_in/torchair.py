"""torchair, which comes with torch-npu and gives `torch.compile` a back end for the card.

Dynamo cannot trace the stand-in's tensors, so what asks for that back end runs as it is written.
"""

from functools import wraps
from typing import Any
from unittest.mock import MagicMock

import torch

from zoo_ascend.stand_in.torch_npu import register_module

_BACKEND = object()


def register() -> None:
    config = {"CompilerConfig": MagicMock}  # it takes any setting
    register_module("torchair", {**config, "get_npu_backend": lambda **_: _BACKEND})
    register_module("torchair.configs", {})
    register_module("torchair.configs.compiler_config", config)
    compile = torch.compile

    @wraps(compile)
    def compile_unless_for_the_card(model: Any = None, **options: Any) -> Any:
        if options.get("backend") is not _BACKEND:
            return compile(model, **options)
        return (lambda function: function) if model is None else model

    torch.compile = compile_unless_for_the_card
