"""config.json, checked: the keys that decoders share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
import torch

from zoo_core.errors import ZooError
from zoo_core.plugin.quantization import METHOD
from zoo_core.plugin.ranks import Ranks
from zoo_core.plugin.rope import Rope, RopeSettings

# The bounds are far past any real model, and stop a slip from taking the machine down.
Size = Annotated[int, pydantic.Field(gt=0, le=2**22, strict=True)]
"""The type of a config's width, or of another size: a whole number from 1 to 2**22.

A field's own `le` would not lower that bound, so give a narrower field the type `int`.
"""
Count = Annotated[int, pydantic.Field(gt=0, le=1024, strict=True)]
"""The type of a config's number of layers, heads or experts: from 1 to 1024."""
_LONGEST_CONTEXT = 2**24  # FP32 holds every position up to here
Config = TypeVar("Config", bound=pydantic.BaseModel)
Model = TypeVar("Model")


@dataclass(frozen=True)
class Spec:
    """What a model is built for."""

    config: Mapping[str, Any]
    """config.json, as it was read."""
    dtype: torch.dtype
    """Of weights, caches and matmul inputs. Accumulation, the residual and logits are FP32."""
    drafting: bool = False
    """Whether the MTP layer runs too, numbered after the last layer."""
    int8: bool = False
    """W8A8: whether projections take INT8 weights and activations.

    If the checkpoint is INT8 already, `Decoder` then gives each projection its stored type.
    """
    ranks: Ranks = field(default_factory=Ranks)
    """The devices that share each layer."""

    @property
    def projection_dtype(self) -> torch.dtype:
        """What to read a projection's weights in: a rounding before INT8's would move codes."""
        return torch.float32 if self.int8 else self.dtype

    def built(self, build: Callable[["Spec"], Model]) -> Model:
        """`build(spec)`, which runs once for this spec, however many hooks ask for the model."""
        if build not in self._models:
            self._models[build] = build(self)
        model: Model = self._models[build]
        return model

    @cached_property
    def _models(self) -> dict[object, Any]:
        return {}

    def parse(self, schema: type[Config]) -> Config:
        """The config as a pydantic model; an error names each bad key and its value."""
        try:
            return schema.model_validate(self.config)
        except pydantic.ValidationError as error:
            problems = "; ".join(_describe(problem) for problem in error.errors())
            raise ZooError(f"config.json: {problems}") from error


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"{key} is missing"
    return f"{key} is {problem['input']!r}, but {problem['msg'].replace('Input', 'it', 1)}"


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint keeps its language model's settings in `text_config`."""
    text = config.get("text_config")
    own = {key: value for key, value in config.items() if key != "text_config"}
    return {**own, **(text if isinstance(text, Mapping) else {})}


def _refuse_misplaced_rope(config: Mapping[str, Any]) -> None:
    text = config.get("text_config")
    if not isinstance(text, Mapping) or "hidden_size" in config:
        return
    for key in ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor"):
        inner = text.get("rope_parameters")
        known = [text.get(key), inner, inner.get(key) if isinstance(inner, Mapping) else None]
        if config.get(key) and config[key] not in known:
            raise ValueError(
                f"{key} is beside text_config, where the language model does not read it: "
                "its settings belong in text_config.rope_parameters"
            )


def _inherit(rope: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings, with those that transformers takes from the rest of the config."""
    longest = config.get("max_position_embeddings")
    inherited = {
        "rope_theta": config.get("rope_theta"),
        "rope_type": rope.get("type"),
        "original_max_position_embeddings": longest,
    }
    own = {key: v for key, v in (*inherited.items(), *rope.items()) if v is not None}
    original, kind = own.get("original_max_position_embeddings"), own.get("rope_type")
    implied = kind == "longrope" or (kind == "yarn" and "factor" in rope)  # by a null
    if implied and type(longest) is int and type(original) is int and original > 0:
        own.setdefault("factor", longest / original)
    return own


class Quantization(pydantic.BaseModel, frozen=True):
    quant_method: str
    weight_block_size: tuple[Size, Size] = (128, 128)


class DecoderConfig(pydantic.BaseModel, frozen=True, protected_namespaces=()):
    """The keys of config.json that every decoder has. A family's subclass adds or narrows keys.

    It reads `text_config` too, and both of transformers' spellings of the RoPE settings.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for keys that config.json leaves out."""
    quant_methods: ClassVar[Collection[str]] = ()
    """The values of `quantization_config.quant_method` that the plugin reads by itself."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    max_position_embeddings: Annotated[int, pydantic.Field(gt=0, le=_LONGEST_CONTEXT, strict=True)]
    rms_norm_eps: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    rope_parameters: RopeSettings
    rope_by_layer_type: dict[str, RopeSettings] | None = None
    """Set if `rope_parameters` holds settings for each of the `layer_types`."""
    quantization_config: Quantization | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _unify_spellings(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        _refuse_misplaced_rope(config)
        merged = {**cls.defaults, **flattened(config)}
        if merged.get("hidden_act") == "swish":
            merged["hidden_act"] = "silu"
        rope = merged.get("rope_scaling") or merged.get("rope_parameters") or {}
        if isinstance(rope, Mapping):
            if by_type := {key: v for key, v in rope.items() if isinstance(v, Mapping)}:
                merged["rope_by_layer_type"] = {k: _inherit(v, merged) for k, v in by_type.items()}
            elif original := merged.get("original_max_position_embeddings"):
                rope = {**rope, "original_max_position_embeddings": original}
            rope = _inherit(rope, merged)
        return cls.normalize({**merged, "rope_parameters": rope})

    @pydantic.field_validator("quantization_config")
    @classmethod
    def _check_method(cls, settings: Quantization | None) -> Quantization | None:
        if settings and settings.quant_method not in ("fp8", METHOD, *cls.quant_methods):
            own = "".join(f"{method}, " for method in cls.quant_methods)
            raise ValueError(
                f"quantization_config.quant_method is {settings.quant_method!r}, which is not "
                f"supported. zoo reads {own}fp8 in blocks, and the INT8 checkpoints of "
                "compressed-tensors and ModelSlim"
            )
        return settings

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Override it to rename or derive a family's keys, before any value is checked."""
        return cls.respelt(config)

    @classmethod
    def respelt(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config  # the first release's name for `normalize`

    def rope_settings(self, layer_type: str) -> RopeSettings:
        """The RoPE settings for layers of a type, such as "sliding_attention"."""
        if self.rope_by_layer_type and layer_type not in self.rope_by_layer_type:
            raise ZooError(f"config.json: rope_parameters has no entry for {layer_type}")
        return (self.rope_by_layer_type or {}).get(layer_type, self.rope_parameters)

    @property
    def quant_method(self) -> str | None:
        """How the checkpoint is quantised, if it is."""
        return self.quantization_config.quant_method if self.quantization_config else None

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        settings = self.quantization_config
        return settings.weight_block_size if settings and settings.quant_method == "fp8" else None

    @property
    def end_tokens(self) -> Collection[int]:
        """Ids that stop generation, beyond those that the checkpoint's files name."""
        return ()

    @property
    def context_limit(self) -> int:
        """The most tokens that a sequence can have."""
        rope = self.rope_parameters
        if rope.rope_type == "longrope":  # past this, every position's frequencies would change
            return rope.original_max_position_embeddings
        every = (self.rope_by_layer_type or {"": rope}).values()
        stretched = min(_LONGEST_CONTEXT, *(settings.stretched_context for settings in every))
        return max(self.max_position_embeddings, stretched)


class GroupedQueryConfig(DecoderConfig, frozen=True):
    """The keys of a decoder with grouped-query attention and an MLP."""

    reads_attention_bias: ClassVar[bool] = False
    """Set it if the model has biases when `attention_bias` says so. If not, that is refused."""

    intermediate_size: Size
    num_attention_heads: Count
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> "GroupedQueryConfig":
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not divisible by "
                f"num_key_value_heads ({self.kv_heads})"
            )
        if self.attention_bias and not self.reads_attention_bias:
            raise ValueError(
                "attention_bias is true, but tensors such as "
                "model.layers.0.self_attn.q_proj.bias are not supported"
            )
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim is {self.head_size}, but RoPE needs an even number")
        return self

    @property
    def kv_heads(self) -> int:
        """The number of key-value heads."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """`head_dim`, or what transformers takes in its absence."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        """RoPE over the whole of each head."""
        return Rope(self.head_size, self.rope_parameters)
