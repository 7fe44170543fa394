"""Checks that every kernel of every plugin must pass."""

import torch

from zoo_core import ZooError
from zoo_core.graph.call import Call
from zoo_core.launcher import BoundKernels
from zoo_core.network import Network
from zoo_core.platforms import Emu, Sim, select_platform
from zoo_core.platforms.sim import check_passes
from zoo_core.source import resolve
from zoo_core.step import Chunk, pages_for


def launcher(kernels, platform):
    """Like a runner's, but it takes and returns CPU tensors."""
    bound = BoundKernels(kernels, select_platform(platform))

    def launch(name, *tensors, **options):
        placed = [bound.place(tensor) for tensor in tensors]
        result = bound(name, *placed, **options)
        for tensor, on_device in zip(tensors, placed, strict=True):
            if tensor is not on_device:
                tensor.copy_(on_device)
        return result.cpu() if torch.is_tensor(result) else tuple(t.cpu() for t in result)

    return launch


def copy_of(call):
    """With zeros for poison: PyPTO's own comparison counts NaN against NaN as a mismatch."""
    tensors = [t.nan_to_num() if t.is_floating_point() else t.clone() for t in call.tensors]
    return Call(call.kernel, call.signature, tensors, call.options)


def captured_calls(folder, dtype, prompts, speculative=None):
    """The last launch of each specialisation of each kernel, in a ragged prefill and a decode."""
    source = resolve(folder)
    network = Network(source.plugin, source.config, dtype, Emu(), speculative)
    checkpoint, calls = network.open(folder), {}
    network.launch.before_launch = lambda name, call: calls.update(
        {(name, call.specialisation): copy_of(call)}
    )
    each = pages_for(max(map(len, prompts)) + 1)
    sizes = (each * len(prompts), len(prompts))
    caches = [network.new_caches(layer, *sizes) for layer in network.all_layers]
    prefill = [Chunk(p, 0, range(n * each, (n + 1) * each), n) for n, p in enumerate(prompts)]
    for chunks in (prefill, [Chunk([2], chunk.end, chunk.pages, chunk.slot) for chunk in prefill]):
        step = network.step(chunks)
        hidden = network.runner.embed(network.weights(checkpoint, "embedding"), step)
        for layer in network.all_layers:
            if layer == network.draft_layer:
                hidden = network.runner.draft_input(
                    hidden, network.weights(checkpoint, "draft"), step
                )
            weights = network.weights(checkpoint, layer)
            hidden = network.run_layer(layer, hidden, weights, caches[layer], step)
        logits = network.runner.logits(hidden, network.weights(checkpoint, "head"))
    network.runner.pick(logits, logits.shape[1] - 3)
    assert {name for name, _ in calls} == set(network.launch.kernels)
    return [(name, call) for (name, _), call in calls.items()]


def assert_emu_equals_sim(name, call):
    emulated, interpreted = copy_of(call), copy_of(call)
    Emu().run(emulated)
    Sim().run(interpreted)
    triples = list(zip(call.tensors, emulated.tensors, interpreted.tensors, strict=True))
    for _, ours, theirs in triples:
        # Sums in another order can flip a BF16 rounding: one unit in the last place.
        rounded = any(tensor.dtype == torch.bfloat16 for tensor in call.tensors)
        tolerance = 2**-7 if rounded and ours.is_floating_point() else 1e-5
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{name}: {text}"
        )
    assert any(not torch.equal(before, after) for before, after, _ in triples), name


def assert_every_kernel_is_sound(folder, dtype, prompts, speculative=None):
    problems = []
    for name, call in captured_calls(folder, dtype, prompts, speculative):
        try:
            assert_emu_equals_sim(name, call)
            assert check_passes(copy_of(call)) > 0
        except (AssertionError, ZooError) as error:
            problems.append(f"{name}: {error}")
    assert not problems, "\n".join(problems)
