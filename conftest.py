import gc
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("zoo", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("zoo")

# Left out of `make test`, to keep CI short. Every kernel is still lowered there at a small size.
SLOW = [
    r"compiles\[(?!qwen3-14b)",
    r"compiles_at_published_sizes",
    r"the_signature_command",
    r"(deepseek|qwen3\.py).*across_ranks\[2",
    r"llama.*(across_ranks|agrees_with_sim)",
    r"in_fp32\[(pro's order|one group|equal heads|.*odd sizes-plain|tiny-plain)",
    r"right_and_wrong_drafts\[.*512",
    r"examples_run\[(usage|serving)",
    r"two_runs_share_a_cache",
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
    items.sort(key=lambda item: "packaging" not in item.nodeid)  # the longest must not come last
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def platform(request):
    return request.config.getoption("--platform")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _shared_traces(monkeypatch):
    """Each validation would trace its kernels afresh. `plant` renews those that it changes."""
    monkeypatch.setattr("zoo_core.validation.run.forget_kernels", lambda: None)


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
    from zoo_core.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["zoo", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    return run
