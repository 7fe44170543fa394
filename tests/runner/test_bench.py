"""`zoo bench`, and that it agrees with `zoo info` and the engine on what fits."""

import json
import shlex

import numpy as np
import pytest
import typer
from support.checkpoints import TINY_QWEN3

from zoo_runner.bench import step_times
from zoo_runner.bench.load import Load, schedule
from zoo_runner.cli.commands import app
from zoo_runner.engine.memory import CacheSize, Memory
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import resolve


@pytest.fixture
def every_step_takes_10_ms(monkeypatch):
    monkeypatch.setattr(
        step_times, "profiled_microseconds", lambda _, steps, replay: [10_000.0] * len(steps)
    )


def bench(zoo, *arguments):
    status, out, err = zoo("bench", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.usefixtures("every_step_takes_10_ms")
def test_the_figures_by_hand(zoo):
    """A prompt of 1,100 tokens takes three steps, and each later token one."""
    found = bench(zoo, "qwen3-0.6b", "--concurrency=1", "--input-len=1100", "--output-len=8")
    assert (found["median_ttft_ms"], found["p99_tpot_ms"]) == pytest.approx((30, 10))
    assert found["output_throughput"] == pytest.approx(8 / 0.1)
    assert (found["serve_command"], found["simulated"]) == ("zoo serve qwen3-0.6b", True)


@pytest.mark.usefixtures("every_step_takes_10_ms")
def test_it_compares_the_layouts_on_the_fewest_cards(zoo):
    found = bench(zoo, "qwen3-30b-a3b", "--concurrency=8", "--input-len=200", "--output-len=4")
    sizes = {(one["tensor_parallel_size"], one["data_parallel_size"]) for one in found["layouts"]}
    assert sizes == {(2, 1), (1, 2)}
    _, name, *arguments = shlex.split(found["serve_command"])
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert given["tensor_parallel_size"] * given["data_parallel_size"] == 2


def test_padding_mixed_steps_and_preemption_count():
    network = dry_network(resolve("qwen3-0.6b"), Build())
    run = schedule(network, CacheSize(pages=7, slots=8), Load(3, 250, 40, 3))
    assert run.preemptions > 0
    lengths = [step.groups[0][:, 0] for step in run.steps]
    assert any(1 in own and own.max() > 1 for own in lengths)
    assert {len(own) for own, step in zip(lengths, run.steps, strict=True) if step.decodes} <= {
        1,
        2,
        4,
    }


def test_steps_between_the_profiled_ones_are_interpolated():
    sizes = np.array(
        [[n, n, n, 900 * n + 50 * c, 900 * n + 50 * c, n] for n in (8, 16, 32) for c in range(99)],
        float,
    )
    true = 20_000 + 30 * sizes[:, 0] + 0.1 * sizes[:, 3]
    known = step_times.representatives(sizes)
    assert len(known) <= step_times.PROFILED_STEPS
    assert step_times.interpolated(sizes, sizes[known], true[known]) == pytest.approx(
        true, rel=0.02
    )


def test_a_load_that_cannot_fit_is_refused_with_the_numbers(zoo):
    status, out, err = zoo("bench", "qwen3-32b", "--tensor-parallel-size=1")
    assert (status, out) == (2, "")
    assert "do not fit 1 card" in err
    assert "the weights take 65.5 GB" in err


@pytest.mark.usefixtures("every_step_takes_10_ms")
def test_info_bench_and_the_engine_agree_on_what_fits(zoo, monkeypatch):
    model = "qwen3.5-4b"
    room = json.loads(zoo("info", model, "--context=4096", "--json")[1])["room"]
    load = model, "--tensor-parallel-size=1", "--input-len=4095", "--output-len=1"
    command = bench(zoo, *load, f"--concurrency={room}", f"--num-prompts={room}")["serve_command"]
    assert zoo("bench", *load, f"--concurrency={room + 1}")[0] == 2
    network = dry_network(resolve(model), Build())
    monkeypatch.setattr(network.platform, "is_card", True)
    monkeypatch.setattr(network.platform, "free_memory", lambda: 64 * 10**9)
    flags = dict(zip(command.split()[3::2], map(int, command.split()[4::2]), strict=True))
    pages = flags.get("--cache-tokens", 0) // 128 or None
    size = Memory(network).for_server(flags.get("--max-requests", 256), pages)
    assert min(size.slots, size.pages // 32) == room > 100


@pytest.mark.slow
def test_its_step_times_are_the_profiles(zoo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_QWEN3))
    found = bench(zoo, tmp_path, "--concurrency=1", "--input-len=16", "--output-len=2")
    profile = json.loads(zoo("profile", tmp_path, "--batch=1", "--context=17", "--json")[1])
    assert found["median_tpot_ms"] == pytest.approx(profile["step_cycles"] / 1.8e6, rel=0.02)
