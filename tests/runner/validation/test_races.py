"""Races in a whole model: the default validation, --compile-only, and the profile."""

import json
from pathlib import Path

import pytest
from support.checkpoints import TINY_QWEN3, TINY_QWEN3_MOE

import zoo_core
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.execution import fusion, recorder
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.step_races import check_steps, decode, launches_of

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 256}
DENSE = TINY_QWEN3 | SMALL | {"hidden_size": 2048}  # wide enough that a norm's tile is split
MOE = TINY_QWEN3_MOE | SMALL
needs_0_2_0 = pytest.mark.skipif(SINCE_0_2_1, reason="0.2.1 orders reads along a dynamic axis")


@pytest.mark.parametrize("model", ["qwen3-0.6b", "qwen3-30b-a3b"])
def test_a_dense_and_an_moe_layer_have_no_race_at_their_published_widths(model):
    checked = check_steps(dry_network(resolve(model), Build(), routed=True), [decode(16)])
    assert "attention+mlp" in {launch.name for launch, _ in checked}
    assert [race for _, check in checked for race in check.races] == []


@pytest.mark.parametrize("most", [12, 13])
def test_a_full_queue_is_not_cut_among_the_experts(monkeypatch, tmp_path, most):
    monkeypatch.setattr(recorder, "_MOST_OPS", most)
    network = dry_network(resolve(synthetic_checkpoint(tmp_path, MOE)), Build(), routed=True)
    launches = launches_of(network, [decode(16)])
    assert [race for launch in launches for race in launch.early_reads] == []


def without_barriers(monkeypatch):
    monkeypatch.setattr(fusion, "_stitches", lambda calls, edges: ([0] * len(calls), set()))


def with_no_barrier_after_a_norm(monkeypatch):
    def stitches(calls, edges, honest=fusion._stitches):
        return [max(number - 1, 0) for number in honest(calls, edges)[0]], set()

    monkeypatch.setattr(fusion, "_stitches", stitches)


def with_the_routing_in_one_launch(monkeypatch):
    monkeypatch.setattr(
        recorder, "fuse_stages", lambda _, ops, edges: [("all", fusion.fuse("all", ops))]
    )


def with_a_loop_bound_read_first(monkeypatch):
    """`dispatch` moves to the first launch, so the second begins with the experts' loop."""

    def cut(stages, ops, edges, honest=fusion.fuse_stages):
        names = [call.signature.name for _, call in ops]
        if "dispatch" not in names:
            return honest(stages, ops, edges)
        after = names.index("dispatch") + 1
        return [*honest(stages[:after], ops[:after], {}), *honest(stages[after:], ops[after:], {})]

    monkeypatch.setattr(recorder, "fuse_stages", cut)


def files_of(race):
    return tuple(Path(race[side].rpartition(":")[0]).name for side in ("first", "second"))


@pytest.mark.parametrize(
    ("plant", "config", "kind", "writer"),
    [
        pytest.param(
            with_no_barrier_after_a_norm, DENSE, "read after write", "norm.py", marks=needs_0_2_0
        ),
        pytest.param(without_barriers, DENSE, "read after write", None, marks=pytest.mark.slow),
        pytest.param(
            with_the_routing_in_one_launch, MOE, "steering", "grouping.py", marks=pytest.mark.slow
        ),
        pytest.param(
            with_a_loop_bound_read_first,
            MOE,
            "steering",
            "grouping.py",
            marks=[needs_0_2_0, pytest.mark.slow],
        ),
    ],
)
def test_a_race_fails_the_default_validation(
    zoo, tmp_path, monkeypatch, plant, config, kind, writer
):
    plant(monkeypatch)
    status, out, _ = zoo("run", synthetic_checkpoint(tmp_path, config), "--validate", "--json")
    report = json.loads(out)
    assert (status, report["first_failure"]["metric"]) == (1, "races")
    assert report["races"][0]["second"] in report["first_failure"]["detail"]
    writers = {files_of(race)[0] for race in report["races"] if race["kind"] == kind}
    assert writer in writers if writer else len(writers) > 1
    assert "--only" not in report["replay"]


@pytest.mark.slow
@needs_0_2_0
def test_compile_only_and_the_profile_show_a_race(zoo, tmp_path, monkeypatch):
    with_no_barrier_after_a_norm(monkeypatch)
    folder = synthetic_checkpoint(tmp_path, DENSE)
    status, out, _ = zoo("run", folder, "--compile-only")
    assert status == 1
    assert "would race on a card" in out
    status, out, _ = zoo("profile", folder, "--kernel", "mlp", "--context", 9)
    assert (status, "since the launch races. mlp:" in out) == (0, True)


def test_the_verdict_says_what_it_checked_or_why_it_did_not(zoo, tmp_path, monkeypatch):
    folder = synthetic_checkpoint(tmp_path, TINY_QWEN3 | SMALL)
    last_line = zoo("run", folder, "--validate")[1].splitlines()[-1]
    assert "No race was found in the 10 launches (embedding, attention+mlp," in last_line
    assert "a decode step of 16 at contexts up to 256, and of a ragged prefill" in last_line
    assert zoo_core.validate(folder, prompt_len=5).races is None
    monkeypatch.setenv("PATH", str(tmp_path))
    status, out, _ = zoo("run", folder, "--validate")
    assert status == 0
    assert "Races were not checked: the race check needs a C++ compiler" in out.splitlines()[-1]
