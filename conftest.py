import gc
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("zoo", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("zoo")

# Left out of `make test`, to keep CI short. Each kind of check keeps a cheaper case there.
SLOW = [
    # The conformance kit, and each plugin's own comparisons.
    r"Conformance::test_every_kernel_|compiles_at_published_sizes|its_reference_across_ranks",
    r"(deepseek|qwen3_5|llama|gpt2).*logic_holds_on_its_twin",
    r"(deepseek|llama|gpt2).*its_reference(_in_w8a8|\[float32)",
    r"deepseek_v4.*(what_transformers_saves|cached_decode|depend_on_its_batch|state_does_not_grow)",
    r"deepseek.*each_op_agrees_with_its_naive_version",
    r"in_fp32\[(pro's order|one group|equal heads|.*odd sizes-plain|tiny-plain|three value)",
    # Planted bugs.
    r"deepseek.*a_planted_bug_is_named\[(?!the FP4 nibbles|no group limit)",
    r"the_logic_run_places_a_bug|a_window_that_a_plugin_ignores|what_only_rounding_spoils",
    r"test_planted_bugs.*is_named\[(RoPE|a softmax|a stale)|names_the_one_op\[(deepseek|qwen3.5)",
    r"experts_that_wrap_round|a_clamp_that_is_deleted",
    r"keeps_the_published_experts_and_thresholds\[deepseek-v4",
    # Whole models, and new processes.
    r"the_signature_command|a_cold_run_needs_no_compiler|two_runs_share_a_cache",
    r"smollm2s_greedy_tokens|smollm2_passes_in_w8a8|a_validation_runs_on_sim",
    r"mtp_in_w8a8_across_ranks|a_step_on_two_ranks_with_its_files",
    r"right_and_wrong_drafts|unchanged_too\[v4|goldens_replay_every_check",
    r"an_interrupt_leaves_no_process_or_file\[15|an_unreachable_hub",
    r"a_pages_examples_run",
    # Checkpoints of every family and format.
    r"int8_checkpoints.*(every_family|other_ways|stream|two_ranks|twin|added_ops|mtp|fused|older)",
    r"from_pretrained.*(deepseek.*tied|names\[deepseek|drafter|configs\[(dyn|a window)|ignores_it)",
    r"from_pretrained.*(config_names|at_once|in_fp8)",
]


def pytest_addoption(parser):
    parser.addoption(
        "--platform",
        default="emu",
        choices=["emu", "npu"],
        help="where kernels and models run; npu needs an Ascend card",
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # each xdist worker has one core


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker("slow")
    # The longest must not come last.
    items.sort(key=lambda item: not re.search("test_packaging|test_cycles", item.nodeid))
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def platform(request):
    return request.config.getoption("--platform")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the user's cache folder clean, but share its calculator, which is slow to build."""
    from zoo_core.host.cache import cache_dir

    folder = tmp_path_factory.mktemp("cache")
    (folder / "calculator").symlink_to(cache_dir("calculator"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_CACHE_DIR", str(folder))
        yield


@pytest.fixture
def zoo(monkeypatch, capsys):
    """Run the command in this process, where planted bugs reach it: (status, stdout, stderr)."""
    from zoo_runner.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["zoo", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    return run
