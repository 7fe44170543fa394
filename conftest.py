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
