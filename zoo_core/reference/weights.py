"""Matrices that stay on disk, and are read a few rows at a time as transformers uses them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo_core.reference.quantized import through_int8
from zoo_core.reference.stored import StoredTensors


class StoredMatrix:
    """Stands for a module's weight: the named matrices, one below another.

    torch hands it any call that it is an argument of, so the module's own `forward` still runs.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        tensors: StoredTensors,
        names: Sequence[str],
        dtype: torch.dtype,
        *,
        int8: bool,
        shape: torch.Size | None = None,
        dequantized: bool = False,
    ) -> None:
        """If `dequantized`, stored codes are only its values, and its inputs are not rounded."""
        self.dtype, self.shape = dtype, shape
        self._tensors, self._names, self._int8 = tensors, names, int8 and not tensors.is_int8
        self._shards = tensors.input_shards(names[0])
        self._coded = [None if dequantized else tensors.int8(name) for name in names]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        if function is functional.embedding:
            token_ids, table = args[:2]
            tensors, (name,) = table._tensors, table._names
            rows = tensors[name] if tensors.int8(name) else tensors.stored(name)
            return rows[token_ids].to(table.dtype)
        if function is functional.linear:
            x, weight, *bias = args
            if any(weight._coded):
                return weight._by_stored_types(x)
            pieces = (piece for name in weight._names for piece in weight._tensors.pieces(name))
            own = bias[0] if bias else (kwargs or {}).get("bias")
            return rounded_product(x, pieces, own, int8=weight._int8, shards=weight._shards)
        if function is torch.addmm:  # transformers' Conv1D, whose weight is [inputs, outputs]
            bias, x, weight = args
            return rounded_product(
                x, [weight._whole().T], bias, int8=weight._int8, shards=weight._shards
            )
        whole = (arg._whole() if isinstance(arg, cls) else arg for arg in args)
        return function(*whole, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole(), name)

    def type(self, dtype: torch.dtype = torch.float32) -> Any:
        """A router casts its weight, which must not turn codes into floats."""
        return self if any(self._coded) else self._whole().type(dtype)

    float = type

    def _by_stored_types(self, x: Tensor) -> Tensor:
        """An INT8 projection finds its own bias, which a static one has folded in."""
        narrow, wide = _precisions(x)
        outputs = []
        for name, projection in zip(self._names, self._coded, strict=True):
            if projection is None:
                outputs.append(rounded_product(x, self._tensors.pieces(name), int8=False))
                continue
            with torch.autocast("cpu", enabled=False):
                outputs.append(projection(x.to(narrow).to(wide)).to(narrow))
        return torch.cat(outputs, dim=-1)

    def _whole(self) -> Tensor:
        return torch.cat([self._tensors[name] for name in self._names]).to(self.dtype)


def _precisions(x: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """What a product's inputs and result are rounded to, and what it is computed in."""
    narrow = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return narrow, torch.promote_types(narrow, torch.float32)


def rounded_product(
    x: Tensor, pieces: Iterable[Tensor], bias: Tensor | None = None, *, int8: bool, shards: int = 1
) -> Tensor:
    """x @ weight.T + bias. Under autocast it rounds as a BF16 product does, at FP32's speed."""
    narrow, wide = _precisions(x)
    x = x.to(narrow).to(wide)
    if int8:
        x, pieces = through_int8(x, shards), (through_int8(piece).to(wide) for piece in pieces)
    else:
        pieces = (piece.to(narrow).to(wide) for piece in pieces)
    with torch.autocast("cpu", enabled=False):
        product = torch.cat([functional.linear(x, piece) for piece in pieces], dim=-1)
    return (product if bias is None else product + bias).to(narrow)
