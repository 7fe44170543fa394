"""Probes for `zoo doctor --card` that go wrong in each way. Its worker imports them."""

import os
import signal
from functools import partial

import torch

from zoo_ascend.graph.call import Call
from zoo_core.ops.vocabulary import embedding
from zoo_runner.validation.self_test.examining import compare

TABLE = torch.arange(256.0).view(8, 32)


def lookup(*ids):
    ids = torch.tensor(ids, dtype=torch.int32)
    return Call.bind(embedding(8, 32, TABLE.dtype), ids, TABLE, torch.zeros(len(ids), 32))


def _fault(card):
    call = lookup(8)
    card.launch(call.kernel, *map(card.place, call.tensors), checks=True)


def going_wrong():
    yield "a fault", _fault
    yield "a crash", lambda _: os.kill(os.getpid(), signal.SIGKILL)
    yield "a lookup", partial(compare, "a lookup", lookup(3))
