"""Probes for `zoo doctor --card` that go wrong in each way. Its worker imports them."""

import os
import signal
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_core.ops.vocabulary import embedding
from zoo_runner.execution.fusion import FusedKernel
from zoo_runner.validation.self_test.examining import compare
from zoo_runner.validation.self_test.repeating import repeat, repeated_steps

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


def _with_a_stale_graph(source, card):
    with patch("zoo_ascend.stand_in.torch_npu.NPUGraph.replay"):
        return repeat("a stale graph", source, card, replay=True)


def _with_a_rare_race(source, card):
    """In one fused launch, a row is never written."""
    run, fused = card.run, count()

    def racing(call, checks=False):
        run(call, checks)
        if isinstance(call.kernel, FusedKernel) and next(fused) == 7:  # the fourth run's last
            for written in trace(call).written_arguments():
                call.tensors[written][5].zero_()

    with patch.object(card, "run", racing):
        return repeat("a rare race", source, card)


def narrow_repeated_steps():
    narrow = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 32}
    narrow |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    sources = []
    for name, probe in repeated_steps():
        sources.append(replace(source := probe.args[1], config=source.config | narrow))
        yield name, partial(repeat, name, sources[-1], **probe.keywords)
    yield "a stale graph", partial(_with_a_stale_graph, sources[0])
    yield "a rare race", partial(_with_a_rare_race, sources[0])
