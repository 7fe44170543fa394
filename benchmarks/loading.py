"""The time to read a checkpoint, against its number of tensors in one file."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

import zoo_core
from zoo_core.host.cache import scratch_dir
from zoo_core.plugin.quantization import int8_config
from zoo_core.reference import StoredTensors, streamed_model
from zoo_runner.testing.checkpoints import synthetic_checkpoint

EXPERTS = 512
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


def many_tensors() -> None:
    with scratch_dir() as folder:  # the first of each also imports
        _write(folder, 1, int8=False)
        zoo_core.load(folder)
        _reference(folder)
    for kind, sizes in (("BF16", (3, 8, 33)), ("W8A8", (2, 4, 17))):
        for layers in sizes:
            with scratch_dir() as folder:
                count = _write(folder, layers, kind == "W8A8")
                ours, theirs = _seconds(zoo_core.load, folder), _seconds(_reference, folder)
            print(
                f"{kind}, {count:,} tensors: zoo_core.load {ours:.1f} s, "
                f"the reference {theirs:.1f} s, of CPU time"
            )


def _write(folder: Path, layers: int, int8: bool) -> int:
    config = CONFIG | {"num_hidden_layers": layers}
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
        for layer in range(layers)
        for expert in range(EXPERTS)
        for part in ("gate", "up", "down")
    ]
    types = int8_config(dict.fromkeys(names, "W8A8_DYNAMIC"))
    synthetic_checkpoint(folder, config | ({"quantization_config": types} if int8 else {}))
    (folder / "config.json").write_text(json.dumps(config))
    shards = sorted(folder.glob("*.safetensors"))
    tensors = {name: t.clone() for shard in shards for name, t in load_file(shard).items()}
    save_file(tensors, folder / "model.safetensors")
    return len(tensors)


def _reference(folder: Path) -> None:
    """Build transformers' model, and read every weight once."""
    tensors = StoredTensors(folder)
    streamed_model(tensors, tensors.config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = [name for name in list(file.keys()) if name.endswith(".weight")]
    for name in names:
        tensors[name]


def _seconds(work: Callable[[Path], object], folder: Path) -> float:
    started = time.process_time()
    work(folder)
    return time.process_time() - started
