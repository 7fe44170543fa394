"""The sampler, against transformers' processors and `torch.multinomial`."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from zoo_runner.engine.sampler import Sampler
from zoo_runner.engine.sampling import Sampling

SIZE, PROMPT = 40, [3, 3, 9]


def plain_choice(logits, new, sampling, generator):
    scores = logits.double()[None].clone()
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    ids = torch.tensor([PROMPT + new])
    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, scores)
    for token in set(new):
        scores[0, token] -= sampling.presence_penalty
        scores[0, token] -= sampling.frequency_penalty * new.count(token)
    if sampling.temperature == 0:
        return int(scores.argmax())
    return int(torch.multinomial(probabilities(scores, sampling), 1, generator=generator))


def probabilities(scores, sampling):
    warpers = [
        TemperatureLogitsWarper(sampling.temperature),
        MinPLogitsWarper(sampling.min_p),
        TopKLogitsWarper(sampling.top_k or scores.shape[1]),
        TopPLogitsWarper(sampling.top_p),
    ]
    return LogitsProcessorList(warpers)(None, scores)[0].softmax(0)


@settings(max_examples=100)
@given(
    st.builds(
        lambda **settings: Sampling(**settings),
        max_tokens=st.just(1),
        temperature=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
        top_p=st.sampled_from([1.0, 0.95, 0.5, 0.1, 0.0]),
        top_k=st.sampled_from([0, 1, 7, SIZE, 10**6]),
        min_p=st.sampled_from([0.0, 0.05, 0.6]),
        repetition_penalty=st.sampled_from([1.0, 0.7, 1.8]),
        presence_penalty=st.sampled_from([0.0, -1.0, 1.5]),
        frequency_penalty=st.sampled_from([0.0, -0.2, 0.7]),
        logit_bias=st.sampled_from([{}, {3: 2.5, 7: -100}]),
        seed=st.integers(0, 99),
    )
)
def test_every_choice_equals_that_of_a_plain_sampler(sampling):
    sampler, generator = Sampler(sampling, PROMPT), torch.Generator().manual_seed(sampling.seed)
    new = []
    for logits in torch.randn(20, SIZE, generator=torch.Generator().manual_seed(sampling.seed)):
        expected = plain_choice(logits, new, sampling, generator)
        new.append(sampler.choose(logits.numpy()))
        assert new[-1] == expected


@pytest.mark.parametrize("limits", [{}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.9}, {"min_p": 0.3}])
def test_with_no_seed_the_choices_have_transformers_distribution(monkeypatch, limits):
    monkeypatch.setattr("zoo_runner.engine.sampler._random", random.Random(0))
    logits = torch.full((1, 1100), -30.0)
    logits[0, [0, 511, 512, 700, 1024, 1099]] = torch.tensor([0.3, 2.0, -1.0, 1.1, 0.0, 1.7])
    sampling = Sampling(max_tokens=1, temperature=1.5, **limits)
    expected, sampler = probabilities(logits.double(), sampling), Sampler(sampling, PROMPT)
    draws = torch.tensor([sampler.choose(logits[0].numpy()) for _ in range(1500)])
    assert expected[draws].min() > 0
    assert (draws.bincount(minlength=1100) / 1500 - expected).abs().max() < 0.04


def test_a_tie_at_the_edge_goes_to_the_lower_id():
    def chosen(**limits):
        sampler = Sampler(Sampling(max_tokens=1, temperature=1, seed=0, **limits), PROMPT)
        return {sampler.choose(np.float32([1, 0, 1, 1, 1])) for _ in range(60)}

    assert (chosen(top_k=2), chosen(top_p=0.6), chosen(top_p=0)) == ({0, 2}, {0, 2, 3}, {0})


def test_a_tiny_temperature_is_greedy():
    sampler = Sampler(Sampling(max_tokens=1, temperature=1e-320), PROMPT)
    assert sampler.choose(np.float32([1, 300, -5])) == 1
