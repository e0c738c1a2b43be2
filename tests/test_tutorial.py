"""docs/tutorial.md, with each step's changes applied in turn."""

import contextlib
import io
import json
import os
import re
from unittest import mock

import pytest

from hsgd.cli.main import main
from tests.commands import ON_LOOPBACK, ROOT, TORCHRUN, started


def scripts():
    script = ""
    for section in re.split(r"^## \d", (ROOT / "docs/tutorial.md").read_text(), flags=re.M)[1:]:
        for kind, code in re.findall(r"^```(py|diff)\n(.*?)^```", section, re.DOTALL | re.M):
            lines = code.splitlines(keepends=True)
            old, new = ("".join(e[1:] for e in lines if e[:1] != sign) for sign in "+-")
            assert kind == "py" or script.count(old) == 1
            script = code if kind == "py" else script.replace(old, new)
        yield script


def run(_, script, folder):
    output, home = io.StringIO(), os.getcwd()
    with (
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(output),
    ):
        os.chdir(folder)
        try:
            exec(script, names := {})
        finally:
            os.chdir(home)
    getattr(names["optimizer"], "close", dict)()
    return output.getvalue()


def one_small_error(outputs, count):
    errors = re.findall(r"error (\d\.\d{6})", "".join(outputs))
    return len(errors) == count and len(set(errors)) == 1 and float(errors[0]) < 0.005


@pytest.mark.sampled(3)
@pytest.mark.parametrize("step", [1, 2, 3])
def test_one_job(ranks, tmp_path, step):
    assert one_small_error(ranks(8, run, list(scripts())[step - 1], tmp_path), 8)
    if step == 3:
        assert main(["report", str(tmp_path / "runs/here")]) == 0
        assert "is limited by" in (tmp_path / "runs/here/report.html").read_text()


@pytest.mark.slow
def test_two_sites(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(list(scripts())[3])
    monkeypatch.setenv("STORE", "store")
    with contextlib.ExitStack() as stack:
        sites, command = [], (*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", "train.py")
        for name in "oslo", "lima":
            monkeypatch.setenv("SITE", name)
            sites.append(stack.enter_context(started(*command, cwd=tmp_path)))
        outputs = [each.communicate(timeout=150) for each in sites]
    assert one_small_error([out for out, _ in outputs], 4), outputs
    assert main(["status", str(tmp_path / "store")]) == 0
    assert "rounds are done, and the sites have finished" in capsys.readouterr().out
    last = json.loads(max(tmp_path.glob("store/rounds/*/record.json")).read_text())
    assert last["totals"]["samples"] == 25_600
