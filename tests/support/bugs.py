"""Plant a bug, and find it."""

import json

from zoo_runner.checkpoint.reader import SafetensorsCheckpoint
from zoo_runner.testing.planting import plant  # noqa: F401


def first_failure(zoo, *arguments):
    status, out, err = zoo("run", *arguments, "--validate", "--json")
    assert status == 1, err or out
    report = json.loads(out)
    assert report["verdict"] == "fail"
    return report["first_failure"]


def misread(monkeypatch, right, wrong):
    """Have the loader read another tensor in place of each with `right` in its name."""
    honest = SafetensorsCheckpoint.read

    def read(self, name, dtype):
        return honest(self, name.replace(right, wrong), dtype)

    monkeypatch.setattr(SafetensorsCheckpoint, "read", read)
