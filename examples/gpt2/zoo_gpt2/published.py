from zoo_core import NamedModel

_SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_CONFIG = {"model_type": "gpt2", **_SIZES}
MODELS = [NamedModel(name="gpt2", repository="openai-community/gpt2", config=_CONFIG)]
