import gc
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("zoo", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("zoo")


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
        # A test that a class inherits from the conformance kit cannot be decorated.
        for mark in item.iter_markers("slow_inherited"):
            if item.name in mark.args or item.originalname in mark.args:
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
