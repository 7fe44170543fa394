import gc
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("zoo", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("zoo")

# Only with --all, to keep CI short. Without them every kernel is still lowered at a small size.
SLOWEST = re.compile(
    r"compiles\[(?!qwen3-14b)"
    r"|deepseek.*across_ranks\[2"
    r"|llama.*(across_ranks|agrees_with_sim)"
    r"|compiles_at_published_sizes"
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slowest tests")
    parser.addoption(
        "--platform",
        default="emu",
        choices=["emu", "npu"],
        help="where kernels and models run; npu needs an Ascend card",
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # each xdist worker has one core


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if SLOWEST.search(i.nodeid)])
        items[:] = [item for item in items if not SLOWEST.search(item.nodeid)]
    items.sort(key=lambda item: "packaging" not in item.nodeid)  # the longest must not come last
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def platform(request):
    return request.config.getoption("--platform")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
