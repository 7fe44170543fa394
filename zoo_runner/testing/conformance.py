"""The tests that every plugin must pass."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import Mock

import pytest
import torch

from zoo_ascend.graph.recording import trace
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.platforms import select_platform
from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import PAGE_SIZE, Chunk
from zoo_core.reference.conditions import Conditions, under
from zoo_runner.api import validate
from zoo_runner.engine.executor import Executor
from zoo_runner.engine.exercise import first_chunks
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.compiling import compile_model
from zoo_runner.profiling.step_races import VALIDATED_STEPS, check_steps
from zoo_runner.testing.calls import assert_sound, captured_calls
from zoo_runner.testing.checkpoints import plain_logits, synthetic_checkpoint

_PAST_A_PAGE = PAGE_SIZE + 6
_TWO_PAGES = 2 * PAGE_SIZE
_HEAVY_IMPORTS = """
import sys
from importlib.metadata import distribution
from zoo_core.discovery.registry import Registry
Registry(distribution(sys.argv[1]).entry_points.select(group="zoo"))
print(*{"torch", "pypto", "transformers"} & set(sys.modules), end="")
"""


class Conformance:
    """Subclass it as `Test...` in a test file, and set `plugin` and `config`."""

    plugin: ClassVar[str]
    """The installed distribution's name."""
    config: ClassVar[Mapping[str, Any]]
    """A small config.json, with every kind of layer and a context of at least 256 tokens."""
    compiled: ClassVar[Sequence[str]] = ()
    """Named models to compile at their published sizes. By default `config` is compiled."""
    speculative: ClassVar[str | None] = None
    """"mtp", if `config` has an MTP layer."""
    ranks: ClassVar[Sequence[int]] = (2,)
    """The tensor-parallel sizes to try, if the plugin supports any."""
    sim_prompts: ClassVar[Sequence[int]] = (19, 3)
    """The prompt lengths on `sim`, which is slow. They must reach every kernel."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "rank_count" in metafunc.fixturenames:
            metafunc.parametrize("rank_count", self.ranks)
        if "model" in metafunc.fixturenames:
            metafunc.parametrize("model", [*self.compiled] or [None])

    @pytest.fixture(autouse=True)
    def _prepare(self, request: pytest.FixtureRequest, tmp_path: Path) -> None:
        self._platform = request.config.getoption("--platform", default="auto")
        self._folder = tmp_path

    def _checkpoint(self) -> Path:
        return synthetic_checkpoint(
            self._folder, self.config, plugin=self.plugin, speculative=self.speculative
        )

    def _network(self, dtype: str, platform: str) -> Network:
        plugin = Registry().only(self.plugin).serving(self.config["model_type"])
        build = Build(dtype, self.speculative)
        return Network(plugin, self.config, build, select_platform(platform))

    def _executor(self, sequences: int) -> Executor:
        network = self._network("float32", self._platform)
        executor = Executor(network, network.open(self._checkpoint()))
        executor.allocate(2 * sequences, sequences)
        return executor

    def _assert_validates(self, dtype: str, **options: Any) -> None:
        options |= {"plugin": self.plugin, "speculative": self.speculative}
        report = validate(
            self._checkpoint(), None, self._platform, dtype, prompt_len=_PAST_A_PAGE, **options
        )
        assert report.verdict == "pass", report.first_failure

    def _skip_without(self, feature: str) -> None:
        if feature not in Registry().only(self.plugin).plugins[0].family.supports:
            pytest.skip(f"{self.plugin} does not declare support for {feature}")

    def test_its_hooks_have_known_names_and_arguments(self) -> None:
        family = Registry().only(self.plugin).plugins[0].family
        for config in (self.config, *(model.config for model in family.models)):
            assert config["model_type"] in family.model_types, "list_models lacks a model_type"

    def test_its_import_is_light(self) -> None:
        distribution = Registry().only(self.plugin).plugins[0].distribution
        command = [sys.executable, "-c", _HEAVY_IMPORTS, distribution]
        heavy = subprocess.check_output(command, text=True)
        assert not heavy, f"listing its models imports {heavy}: import them inside the other hooks"

    def test_it_loads_every_tensor_that_it_declares(self) -> None:
        network = self._network("float32", "emu")
        opened = network.open(self._checkpoint())
        spy = Mock(wraps=opened, streaming=False, __contains__=lambda _, name: name in opened)
        for part in (*network.ends, *network.all_layers):
            network.weights(spy, part)
        read = {call.args[0] for call in spy.read.call_args_list + spy.entry.call_args_list}
        read |= {name for call in spy.stack.call_args_list for name in call.args[0]}
        unread = [name for name in network.layout if name in opened and name not in read]
        assert not unread, f"load_weights never reads {unread}"

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_it_agrees_with_its_reference(self, dtype: str) -> None:
        self._assert_validates(dtype)

    def test_its_logic_holds_on_its_twin(self) -> None:
        """With extreme values, at every edge of a page, a tile and a batch."""
        options: dict[str, Any] = {"plugin": self.plugin, "speculative": self.speculative}
        report = validate(self._checkpoint(), None, self._platform, twin="logic", **options)
        assert report.verdict == "pass", report.first_failure

    def test_its_reference_equals_from_pretrained(self) -> None:
        """Streaming changes how transformers gets its weights, and must change nothing else."""
        network, folder = self._network("float32", "emu"), self._checkpoint()
        (tokens,) = random_tokens([_PAST_A_PAGE], network.config.vocab_size, seed=0)
        arguments = {"layers": len(network.layers), "next_tokens": None, "int8": False}
        with under(run := Conditions()):
            streamed = network.plugin.call(
                "reference_forward", folder=folder, sequences=[tokens], **arguments
            )
        if any(stored.dtype for stored in network.layout.values()):
            pytest.skip("from_pretrained may need other packages for a format of the plugin's own")
        plain = plain_logits(folder, tokens, run.config)
        if plain is None:
            pytest.skip("transformers has no such model_type, and the reference uses no stand-in")
        torch.testing.assert_close(streamed.logits, plain, atol=1e-4, rtol=1e-4)

    def test_it_agrees_with_its_reference_in_w8a8(self) -> None:
        self._skip_without("w8a8")
        self._assert_validates("bfloat16", quantization="w8a8")

    def test_it_agrees_with_its_reference_across_ranks(self, rank_count: int) -> None:
        self._skip_without("tensor-parallel")
        self._assert_validates("float32", tensor_parallel_size=rank_count, batch=2, decode_steps=2)

    def test_cached_decode_equals_prefill(self) -> None:
        """Each run finds the last one's values in its pages and its slot."""
        executor = self._executor(1)
        (tokens,) = random_tokens([_PAST_A_PAGE], executor.network.config.vocab_size, seed=0)

        def logits(*cuts: int) -> torch.Tensor:
            spans = zip((0, *cuts), (*cuts, None), strict=True)
            steps = [executor.forward([Chunk(tokens[a:b], a, [1, 0])]) for a, b in spans]
            return executor.logits(torch.cat(steps))

        whole = logits()
        for cuts in ((1, 2, 3, 4, 5), (3, 70), (64, *range(PAGE_SIZE - 2, _PAST_A_PAGE))):
            torch.testing.assert_close(logits(*cuts), whole, atol=1e-3, rtol=0)

    def test_a_sequence_does_not_depend_on_its_batch(self) -> None:
        lengths = [1, 5, _PAST_A_PAGE, 17, 2]
        executor = self._executor(len(lengths))
        prompts = random_tokens(lengths, executor.network.config.vocab_size, seed=0)

        def next_logits(chunks: list[Chunk]) -> torch.Tensor:
            executor.forward(chunks)
            decoded = [replace(chunk, token_ids=[1], start=chunk.end) for chunk in chunks]
            return executor.logits(executor.forward(decoded))

        together = next_logits(first_chunks(prompts, _TWO_PAGES))
        alone = torch.cat([next_logits(first_chunks([p], _TWO_PAGES)) for p in prompts])
        torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)

    def test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim(self) -> None:
        network = self._network("bfloat16", "emu")
        calls = captured_calls(network, self._checkpoint(), self.sim_prompts)
        never_launched = network.launch.kernels.keys() - {name for name, _ in calls}
        problems = [f"{name}: never launched" for name in never_launched]
        for name, call in calls:
            try:
                enforce_rules(trace(call))
                assert_sound(call)
            except (AssertionError, ZooError) as error:
                problems.append(f"{name}: {error}")
        assert not problems, "\n".join(problems)

    def test_no_launch_races(self) -> None:
        """In the steps of the default validation, fused as a card runs them."""
        source = resolve(self._checkpoint(), plugin_name=self.plugin)
        network = dry_network(source, Build(speculative=self.speculative), routed=True)
        checked = check_steps(network, VALIDATED_STEPS)
        races = [str(race) for _, check in checked for race in check.races]
        assert not races, "\n".join(races)

    def test_every_kernel_compiles(self, model: str | None) -> None:
        source = resolve(model or self._checkpoint(), plugin_name=self.plugin)
        build = Build(speculative=self.speculative)
        launches = compile_model(source, build, every_variant=False)
        races = [str(race) for launch in launches for race in launch.races]
        assert not races, "\n".join(races)
        compiled = {op for launch in launches for op in launch.ops}
        never_launched = dry_network(source, build).launch.kernels.keys() - compiled
        assert not never_launched, f"no step launches {never_launched}"
