"""Roughly what a validation needs, so that one that cannot fit is refused at once."""

from collections.abc import Sequence

from zoo_core.host.cache import cache_dir
from zoo_core.host.resources import require_disk, require_memory
from zoo_core.plugin.layout import Part
from zoo_runner.execution.network import Network

_FP32 = 4
_LOGIT_COPIES = 4  # both sides', and the temporaries that compare them
_SCORE_COPIES = 3  # transformers' eager attention: scores, masked scores, weights


def require_room(network: Network, layers: int, lengths: Sequence[int]) -> None:
    config, rows = network.config, sum(lengths)
    doing = f"validating {rows:,} tokens"
    # An indexer scores every pair of tokens too, and a small model's can have the more heads.
    heads = max(getattr(config, key, 1) for key in ("num_attention_heads", "index_n_heads"))
    scores = _SCORE_COPIES * heads * max(lengths) ** 2
    activations = _FP32 * (_LOGIT_COPIES * rows * config.vocab_size + scores)
    # First without the loader, which makes small tables of its own from the config's sizes.
    require_memory(activations + config.vocab_size * config.hidden_size * 2, doing)
    parts: list[Part] = ["head", *(numbers[0] for numbers in network.layers_by_kind().values())]
    weights = max(network.weight_bytes(part, streaming=True) for part in parts)
    require_memory(activations + weights, doing)
    spilled = 2 * layers * rows * config.hidden_size * _FP32
    require_disk(spilled, cache_dir("scratch"), f"keeping the activations of {rows:,} tokens")
