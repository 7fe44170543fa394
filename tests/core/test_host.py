"""A container's memory, and what the hub says when it refuses."""

import httpx2
import pytest
from huggingface_hub.utils import hf_raise_for_status

from zoo_core.host import resources

V1 = {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.usage_in_bytes": "700\n"}
V2 = {"memory.max": "1000\n", "memory.current": "700\n"}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({**V2, "memory.stat": "anon 550\nactive_file 50\ninactive_file 100\n"}, 450),
        ({**V1, "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n"}, 400),
        ({**V2, "memory.max": "max\n", "memory.stat": ""}, 5000),
        ({**V2, "memory.max": "9000\n", "memory.stat": ""}, 5000),
        ({}, 5000),
    ],
)
def test_a_containers_free_memory_is_its_limit_less_its_use(tmp_path, monkeypatch, files, free):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    machine = resources.psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: machine)
    assert resources.available_memory() == free


@pytest.mark.parametrize(
    ("status", "code", "reason", "advice"),
    [
        (401, "GatedRepo", "Access to model a/b is restricted", "hf auth login"),
        (404, "RevisionNotFound", "Invalid rev id: mian", "no branch, tag or commit 'mian'"),
        (429, "", "Too many requests", "give its folder with --weights"),
    ],
)
def test_a_refusal_by_the_hub_gives_its_reason(zoo, monkeypatch, status, code, reason, advice):
    def refuse(*_, **__):
        request = httpx2.Request("GET", "http://hub.invalid/a/b/resolve/mian/config.json")
        headers = {"X-Error-Code": code, "X-Error-Message": reason}
        hf_raise_for_status(httpx2.Response(status, headers=headers, request=request))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    exit_status, _, err = zoo("info", "a/b", "--revision", "mian")
    assert (exit_status, reason in err, advice in err) == (2, True, True), err
