"""Build a transformers model that holds a module's weights only while the module runs."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo_core.errors import ZooError, first_line
from zoo_core.reference.quantized import through_int8
from zoo_core.reference.stored import StoredTensors


def streamed_model(
    tensors: StoredTensors, layers: int, int8: bool = False, never_int8: Collection[str] = ()
) -> Any:
    """transformers' causal LM for the checkpoint, in FP32, cut to its first `layers` layers.

    With `int8`, every `nn.Linear` rounds its inputs and weights as W8A8 does, but for the LM head
    and those that are, or are inside, a module with a name in `never_int8`.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        k: v
        for k, v in tensors.config.items()
        if k not in ("auto_map", "quantization_config", "text_config")
    }
    try:
        config = AutoConfig.for_model(**settings)
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
    except Exception as error:  # its config classes raise errors of many kinds
        cause = first_line(error.__cause__ or error)
        raise ZooError(f"transformers cannot build the reference model: {cause}") from error
    model.base_model.layers = model.base_model.layers[:layers]
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    table, head_weight = f"{names[embedding]}.weight", f"{names[head]}.weight"
    nested = tensors.config.get("text_config") or {}
    if head_weight not in tensors and nested.get("tie_word_embeddings", config.tie_word_embeddings):
        head_weight = table
    embedding.forward = lambda token_ids: tensors.stored(table)[token_ids].float()
    for module, name in names.items():
        if type(module) is nn.Linear and module.bias is None:
            weight = head_weight if module is head else f"{name}.weight"
            rounds = int8 and module is not head and set(name.split(".")).isdisjoint(never_int8)
            module.forward = partial(_project, tensors=tensors, name=weight, int8=rounds)
        elif module is not embedding:
            _compute_unstored_buffers(model, module)
            # A convolution's owner may pass its weight to a function, and never call it.
            owner = name.rpartition(".")[0] if isinstance(module, nn.Conv1d) else name
            _load_while_running(model.get_submodule(owner), module, name, tensors)
    return model.eval()


def _project(x: Tensor, tensors: StoredTensors, name: str, int8: bool) -> Tensor:
    """nn.Linear, one piece of the weight at a time."""
    pieces = tensors.pieces(name)
    if int8:
        x, pieces = through_int8(x), map(through_int8, pieces)
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise") or not x.numel():
        return torch.cat([x @ piece.T for piece in pieces], dim=-1)
    linear = torch.ops.mkldnn._linear_pointwise  # the same FP32 product, up to twice as fast
    return torch.cat([linear(x, piece, None, "none", [], "") for piece in pieces], dim=-1)


def _compute_unstored_buffers(model: Any, module: nn.Module) -> None:
    """RoPE's frequencies, made as from_pretrained makes them."""
    if module._non_persistent_buffers_set:
        for name in module._non_persistent_buffers_set:
            setattr(module, name, torch.full_like(getattr(module, name), torch.nan, device="cpu"))
        model._init_weights(module)


def _load_while_running(
    user: nn.Module, module: nn.Module, prefix: str, tensors: StoredTensors
) -> None:
    own = {name: value for name, value in module.state_dict().items() if "." not in name}

    def load(*_: object) -> None:
        # A plugin may have replaced a parameter since, as `stream_experts` does.
        kept = (name for name in own if isinstance(getattr(module, name), Tensor))
        stored = {name: tensors[f"{prefix}.{name}"].to(own[name].dtype) for name in kept}
        module.load_state_dict(stored, strict=False, assign=True)

    def release(*_: object) -> None:
        module.load_state_dict(own, strict=False, assign=True)

    if own:
        user.register_forward_pre_hook(load)
        user.register_forward_hook(release)
