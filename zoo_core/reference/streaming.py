"""Build a transformers model that holds a module's weights only while the module runs."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo_core.errors import ZooError, first_line
from zoo_core.reference import conditions
from zoo_core.reference.stored import StoredTensors
from zoo_core.reference.weights import StoredMatrix


def streamed_model(
    tensors: StoredTensors,
    layers: int,
    int8: bool = False,
    never_int8: Collection[str] = (),
    *,
    dequantized: Collection[str] = (),
) -> Any:
    """Return transformers' causal LM for the checkpoint, in FP32, cut to its first `layers` layers.

    Every module runs its own `forward`. With `int8`, each projection rounds its inputs and weights
    as W8A8 does, except the LM head and those that are, or are inside, a module with a name in
    `never_int8`. A checkpoint that is already INT8 decides each projection's type instead; but
    the head, and modules with a name in `dequantized`, never round their inputs.
    """
    from transformers.pytorch_utils import Conv1D

    run = conditions.current()
    dtype = torch.promote_types(run.dtype, torch.float32)
    model = empty_model(tensors.config, dtype)
    run.config = run.config or model.config
    del decoder_layers(model)[layers:]
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    stored = partial(_stored_name, tensors, f"{model.base_model_prefix}.")
    nested = tensors.config.get("text_config") or {}
    tied = nested.get("tie_word_embeddings", model.config.tie_word_embeddings)
    for module, name in names.items():
        _compute_unstored_buffers(model, module)
        weight = stored(f"{name}.weight")
        if tied and module in (head, embedding) and weight not in tensors:
            weight = stored(f"{names[head if module is embedding else embedding]}.weight")
        coded = tensors.int8(weight) is not None
        if coded or module is embedding or type(module) in (nn.Linear, Conv1D):
            rounds = int8 and module is not head and set(name.split(".")).isdisjoint(never_int8)
            exact = module is head or not set(name.split(".")).isdisjoint(dequantized)
            options = {"int8": rounds, "shape": module.weight.shape, "dequantized": exact}
            del module.weight
            module.weight = StoredMatrix(tensors, [weight], dtype, **options)
        if tensors.is_int8:
            _follow_stored_bias(module, tensors, stored(f"{name}.bias"), coded and not exact)
        # A convolution's owner may pass its weight to a function, and never call it.
        owner = name.rpartition(".")[0] if isinstance(module, nn.Conv1d) else name
        own = {leaf: stored(f"{name}.{leaf}") for leaf in module.state_dict() if "." not in leaf}
        _load_while_running(model.get_submodule(owner), module, own, tensors)
    return model.eval()


def _follow_stored_bias(module: Any, tensors: StoredTensors, name: str, coded: bool) -> None:
    """Smoothing gives biases to modules that had none. An INT8 projection adds its own."""
    if coded:
        module.bias = None
    elif name in tensors and getattr(module, "bias", None) is None:
        module.register_forward_hook(lambda _, inputs, y: y + tensors[name].to(y.dtype))


def decoder_layers(model: Any) -> nn.ModuleList:
    """The model's list of layers, whatever it calls it."""
    for child in model.base_model.children():
        if isinstance(child, nn.ModuleList):
            return child
    raise ZooError(f"the reference finds no list of layers in {type(model.base_model).__name__}")


def empty_model(config: dict[str, Any], dtype: torch.dtype) -> Any:
    """transformers' model for a config, with no weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ignored = ("auto_map", "quantization_config", "text_config")
    try:
        parsed = AutoConfig.for_model(**{k: v for k, v in config.items() if k not in ignored})
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                parsed, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
    except Exception as error:  # its config classes raise errors of many kinds
        cause = first_line(error.__cause__ or error)
        raise ZooError(f"transformers cannot build the reference model: {cause}") from error


def _stored_name(tensors: StoredTensors, base: str, name: str) -> str:
    """As `from_pretrained` does, accept a checkpoint saved without the base model's prefix."""
    bare = name.removeprefix(base)
    return bare if name not in tensors and bare in tensors else name


def _compute_unstored_buffers(model: Any, module: nn.Module) -> None:
    """Make buffers such as RoPE's frequencies, as `from_pretrained` makes them."""
    if module._non_persistent_buffers_set:
        for name in module._non_persistent_buffers_set:
            buffer = getattr(module, name)
            blank = torch.nan if buffer.is_floating_point() else 0
            setattr(module, name, torch.full_like(buffer, blank, device="cpu"))
        model._init_weights(module)


def _load_while_running(
    user: nn.Module, module: nn.Module, stored_names: dict[str, str], tensors: StoredTensors
) -> None:
    empty = {leaf: getattr(module, leaf) for leaf in stored_names}

    def load(*_: object) -> None:
        for leaf, name in stored_names.items():
            # A plugin may have replaced a parameter since, as `stream_experts` does.
            if getattr(module, leaf) is empty[leaf]:
                values = tensors[name].to(empty[leaf].dtype)
                is_parameter = isinstance(empty[leaf], nn.Parameter)
                setattr(module, leaf, nn.Parameter(values, False) if is_parameter else values)

    def release(*_: object) -> None:
        for leaf in stored_names:
            if isinstance(getattr(module, leaf), Tensor):
                setattr(module, leaf, empty[leaf])

    if stored_names:
        user.register_forward_pre_hook(load)
        user.register_forward_hook(release)
