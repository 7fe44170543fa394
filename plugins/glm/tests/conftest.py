import pytest


@pytest.fixture(scope="session")
def platform(request):
    return request.config.getoption("--platform", default="auto")
