"""Made-up prompts, for runs in which the text does not matter."""

import random
from collections.abc import Sequence


def random_tokens(lengths: Sequence[int], vocabulary: int, seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [[generator.randrange(vocabulary) for _ in range(length)] for length in lengths]
