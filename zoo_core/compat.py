"""Released names of members and ops, which earlier plugins and commands still use.

Each class here is a base of today's class. `zoo_core.layers.compat` has the first release's blocks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_RENAMED_OPS = {
    "expert_down": "grouped_matmul",
    "expert_static_codes": "expert_static_quant",
    "gated_product": "silu_and_mul",
    "row_codes": "per_token_quant",
    "side_by_side": "concat",
    "static_codes": "static_quant",
}


def current_op_name(name: str) -> str:
    """Today's name for an op that a user has named."""
    return _RENAMED_OPS.get(name, name)


class ModuleCompat:
    def __init_subclass__(cls: Any, **options: Any) -> None:
        """A subclass may override the method under either name, and call `super()` under it."""
        super().__init_subclass__(**options)
        if method := vars(cls).get("with_quant_config"):
            cls.typed = lambda self, types, prefix: method(self, types, prefix)
        elif "typed" in vars(cls):
            cls.with_quant_config = cls.typed


class QuantConfigCompat:
    def rounding(self: Any, name: str) -> Any:
        return self.activation_scheme(name)


class RanksCompat:
    def sum(self: Any, tensor: Any) -> Any:
        return self.all_reduce(tensor)

    def max(self: Any, tensor: Any) -> Any:
        return self.all_reduce(tensor, "max")

    def share(self: Any, tensor: Any, axis: int = 0, parts: int | None = None) -> Any:
        return self.shard(tensor, axis, parts)

    def once(self: Any, tensor: Any) -> Any:
        return self.on_first(tensor)


class StepCompat:
    @property
    def slots(self: Any) -> Any:
        return self.slot_mapping


class SelectionLogCompat:
    @contextmanager
    def watching_top_k(self: Any, modeling: Any, indexers: Sequence[Any]) -> Iterator[None]:
        select, running = modeling.select_topk_indices, [0]

        def logged(scores: Any, *args: Any, **kwargs: Any) -> Any:
            chosen = select(scores, *args, **kwargs)
            self.add_top_keys(running[-1], chosen[0], scores[0])
            return chosen

        for layer, indexer in enumerate(indexers):
            if indexer is not None:
                indexer.register_forward_pre_hook(lambda *_, layer=layer: running.append(layer))
        modeling.select_topk_indices = logged
        try:
            yield
        finally:
            modeling.select_topk_indices = select
