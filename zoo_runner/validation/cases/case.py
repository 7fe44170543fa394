"""One network, checkpoint and workload, and transformers' side of comparing them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.disk_cache import cached
from zoo_core.plugin.layout import Checkpoint
from zoo_core.reference import Reference
from zoo_core.reference.conditions import Conditions, current, under
from zoo_runner.checkpoint.tokenizer import has_tokenizer
from zoo_runner.execution.network import Network
from zoo_runner.validation.cases.plan import Plan
from zoo_runner.validation.cases.workload import Workload
from zoo_runner.validation.expected import stored
from zoo_runner.validation.expected.provenance import ReferenceCode


@dataclass(frozen=True)
class Target:
    """A stage. The embedding, the head and the pick have no layer."""

    layer: int | None
    stage: str


def first_like(network: Network, other: Network, layer: int | None) -> int:
    """The network's first layer of the kind that `layer` is in the other."""
    return network.layers_by_kind().get(other.runner.layer_kind(layer or 0), [0])[0]


@dataclass(frozen=True)
class Case:
    """Everything that is settled, and checked, before either side runs."""

    plan: Plan
    network: Network
    layers: int
    folder: Path
    checkpoint: Checkpoint
    workload: Workload
    only: Target | None
    cache_key: object | None
    """What its weights are cached under, if its reference is worth caching too."""
    unlike: Collection[int] = ()
    """Layers that run every step, even if earlier ones have done so with the same kernels."""

    @property
    def trained(self) -> bool:
        return has_tokenizer(self.folder)

    @property
    def is_exact(self) -> bool:
        """Whether nothing is rounded to less than FP32."""
        return self.network.spec.dtype == torch.float32 and not self.network.spec.int8

    def run_transformers(self, *, whole: bool = False) -> Reference:
        """With `only`, and unless it must be `whole`, it stops after that stage's layer."""
        layers, drafting = self.layers, self.network.spec.drafting
        if self.only and self.only.layer in range(layers) and not whole:
            layers, drafting = (self.only.layer or 0) + 1, False
        current().input_shards = {
            spelling.removeprefix("model."): matrix.input_shards
            for name, matrix in self.network.layout.items()
            for spelling in (name, *matrix.aliases)
            if matrix.input_shards > 1
        }
        progress.status("Starting transformers")
        reference: Reference = self.network.plugin.call(
            "reference_forward",
            folder=self.folder,
            sequences=self.workload.texts,
            layers=layers,
            next_tokens=self.workload.next_tokens if drafting else None,
            int8=self.network.spec.int8,
        )
        if len(reference.layers) != layers:
            raise ZooError(f"the reference ran {len(reference.layers)} layers, not {layers}")
        return reference

    def fresh_reference(self, *, whole: bool = False) -> Reference:
        feed = partial(self.plan.feed, self.workload) if self.plan.feed else None
        with under(Conditions(feed=feed)):
            return self.run_transformers(whole=whole)

    @contextmanager
    def reference(self) -> Iterator[tuple[Reference, bool]]:
        """And whether it is from an earlier run, so that a kernel's author did not wait for it."""
        code = ReferenceCode(self.network.plugin).identity() if self.cache_key else None
        if code is None:
            yield self.fresh_reference(), False
            return
        spec, last = self.network.spec, self.only and self.only.layer
        inputs = self.cache_key, self.workload.texts, self.plan.twin
        key = code, inputs, self.layers, last, spec.int8, spec.drafting
        is_earlier = True

        def make(folder: Path) -> None:
            nonlocal is_earlier
            is_earlier = False
            stored.keep(folder, self.fresh_reference())

        with cached(key, make) as folder:
            yield stored.read_kept(folder), is_earlier
