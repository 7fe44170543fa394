"""Small checkpoints, written by transformers, in which every tensor matters."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from zoo_core.testing import synthetic_checkpoint
from zoo_runner.testing import saved
from zoo_runner.testing.saved import (  # noqa: F401
    edit_json,
    edit_tensors,
    quantize_fp8,
    random_ids,
    transformers_greedy,
    transformers_logits,
)

TINY_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000000,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TINY_QWEN3_MOE = {
    **TINY_QWEN3,
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
TINY_QWEN3_5 = {
    **TINY_QWEN3,
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def save_checkpoint(folder, config=TINY_QWEN3, **options):
    return saved.save_checkpoint(folder, config, **options)


def save_published(folder, config, *, quantized=True, speculative=None, **changes):
    """Synthetic weights in one file, in the layout that the plugin declares."""
    config = {**config, **changes}
    if quantized:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    synthetic_checkpoint(folder, config, speculative=speculative)
    (shard,) = folder.glob("*.safetensors")
    shard.rename(folder / "model.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    return folder


def save_byte_tokenizer(folder, chat_template=None):
    """256 tokens, one a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)
    wrapped.save_pretrained(folder)
    return wrapped
