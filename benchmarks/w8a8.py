"""What W8A8 loses against BF16 on a trained model, on the English text that validations use."""

import torch

import zoo_core
from zoo_runner.checkpoint.tokenizer import Tokenizer
from zoo_runner.execution.source import resolve
from zoo_runner.validation.cases.workload import text_tokens

MODEL, TOKENS = "smollm2-135m", 520


def loss() -> None:
    source = resolve(MODEL, published_weights=True)
    (tokens,) = text_tokens([TOKENS], Tokenizer(source.folder()), source.config["vocab_size"], 0)
    plain, rounded = (
        zoo_core.load(MODEL, quantization=method).logits(tokens[:-1]).log_softmax(1)
        for method in (None, "w8a8")
    )
    for name, logprobs in (("BF16", plain), ("W8A8", rounded)):
        surprise = torch.nn.functional.nll_loss(logprobs, torch.tensor(tokens[1:]))
        print(f"{name}: perplexity {surprise.exp():.2f}")
    divergence = (plain.exp() * (plain - rounded)).sum(1).mean()
    same = (plain.argmax(1) == rounded.argmax(1)).float().mean()
    print(f"Mean KL divergence {divergence:.3f} nat; the same top token at {same:.1%} of positions")
