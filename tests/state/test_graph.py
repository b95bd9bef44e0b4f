import collections
import random

import numpy as np
import torch

import tensorkeep
from tensorkeep.loader.randomness import generators_in


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def nested(value, levels):
    for _ in range(levels):
        value = [value]
    return value


def test_generators_are_found_in_the_order_that_checkpoints_store():
    expected = [random.Random(), np.random.default_rng(), torch.Generator(), np.random.RandomState(), random.Random()]
    dataset = Holder(
        transforms=[Holder(rng=expected[0]), {"rng": expected[1], "again": expected[0]}],
        deepest=nested(expected[2], 7),
        selection=tensorkeep.Attributes(Holder(rng=expected[3]), exclude=["rng"]),
        too_deep=nested(random.Random(), 8),
        too_long=[random.Random() for _ in range(65)],
        not_searched=[collections.deque([random.Random()]), {random.Random(): "a key"}],
        not_own=[torch.default_generator, random.SystemRandom()],
    )
    dataset.itself = dataset
    assert generators_in(dataset, Holder(dataset=dataset, rng=expected[4])) == expected
