import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from hsgd.cli.main import main
from hsgd.data.scenes import WEATHER
from hsgd.telemetry.energy import find_meter
from hsgd.telemetry.log import RunLog, read_log
from tests.commands import (
    HSGD,
    ON_LOOPBACK,
    TORCHRUN,
    output_of,
    session_members,
    started,
    wait_until,
)


@pytest.mark.slow
def test_default_run_learns_indian_pines_and_reports(tmp_path):
    output = output_of(*HSGD, "train", "--steps", 210, "--algorithm=tiered", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    records = read_log(folder / "log.jsonl")
    assert (records[0]["flags"]["data"], records[0]["groups"]) == (
        ["indian-pines"],
        [[0, 1], [2, 3]],
    )
    assert [r["step"] for r in records if r["event"] == "divergence"] == [0, 50, 100, 150, 200]
    summary = records[-1]
    assert summary["value"] > 0.45  # the largest class is a quarter of the pixels
    assert f"accuracy: {summary['value']:.4f}" in output and "upward" in output
    far, model_bytes = summary["levels"][1], 4 * records[0]["parameters"]
    assert far["bytes"] == pytest.approx(5 * 2 * model_bytes, rel=0.01)
    assert far["all_reduce_bytes"] == 210 * 3 * model_bytes
    assert (folder / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_runs_as_one_worker_under_torchrun(tmp_path):
    flags = ["--data=synthetic", "--steps=10", "--auto", "--bf16", "--watts=9", "--out", tmp_path]
    output = output_of(*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", "-m", "hsgd", "train", *flags)
    assert output.count("accuracy") == 1
    assert read_log(tmp_path / "log.jsonl")[0]["groups"] == [[0, 1]]
    assert "From step 0: [Level(8)]" in output and main(["report", str(tmp_path)]) == 0
    assert "estimate" in (tmp_path / "report.html").read_text() or find_meter(
        torch.device("cpu"), None
    )


@pytest.mark.slow
def test_model_parallel_autoencoding_of_a_users_file_matches_one_rank_a_worker(tmp_path):
    cube = np.random.default_rng(0).normal(size=(25, 29, 7)).cumsum(0).astype(">f4")
    cube[3] = np.nan
    np.save(tmp_path / "cube.npy", cube)
    flags = [
        f"--data={tmp_path}/cube.npy",
        "--layout=bands-last",
        "--workers=2",
        "--partitions=2",
        "--steps=12",
    ]
    for ranks in (1, 2):
        parallel = f"--model-parallel={ranks}", f"--out={tmp_path}/{ranks}"
        assert main(["train", *flags, "-I2", "-G4", "--recompute", *parallel]) == 0
    one, two = (read_log(tmp_path / ranks / "log.jsonl")[-1]["scores"] for ranks in "12")
    assert two == pytest.approx(one, rel=1e-3)
    assert (tmp_path / "2" / "reconstructions.png").exists()


@pytest.mark.slow
def test_forecasting_the_storm_beats_persistence_and_climatology(tmp_path):
    if not WEATHER["storm"][1][0].exists():
        pytest.skip("needs Debian's libncarg-data")
    assert main(["train", "--data=storm", "--workers=2", "--steps=150", f"--out={tmp_path}"]) == 0
    scores = read_log(tmp_path / "log.jsonl")[-1]["scores"]
    assert scores["model"] < min(scores["persistence"], scores["climatology"])
    assert (tmp_path / "maps.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "worker killed", "parent killed"])
def test_no_process_is_left_behind(tmp_path, ending):
    flags = ["--data", "synthetic", "--workers", 2, "--steps", 10**6, "--out", tmp_path]
    with started(*HSGD, "train", *flags) as process:
        wait_until((tmp_path / "log.jsonl").exists)
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        elif ending == "parent killed":
            process.kill()
        else:
            members = session_members(process.pid)
            workers = [
                p for p in members if b"forkserver" in Path(f"/proc/{p}/cmdline").read_bytes()
            ]
            os.kill(max(workers), signal.SIGKILL)
        errors = process.communicate(timeout=60)[1]
        wait_until(lambda: not session_members(process.pid), 20)
    assert process.returncode == {"ctrl-c": 130, "worker killed": 1, "parent killed": -9}[ending]
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--workers 0", "--workers"),
        ("--steps many", "'many'"),
        ("--lr nan", "--lr"),
        ("-I 3 -G 10", "must divide"),
        ("--overlap-steps 50", "less than the period"),
        ("--fragments 25", "inner period 5"),
        ("--local-participation 2", "participation"),
        ("--outer-storage nowhere", "folder"),
        ("--auto --compress int4", "--auto chooses"),
        ("--resume", "--out"),
        ("--groups 5", "4 workers"),
        ("--data nowhere", "nowhere"),
        ("--model-parallel 3", "--heads"),
        ("--data synthetic --task forecast", "--layout"),
        ("--data synthetic --task mae --window 2", "--patch"),
        ("--colour", "--colour"),
        ("--device cuda --workers 999", "999 GPUs"),
        ("--out /dev/null/run", "--out"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, shown, capsys):
    assert main(["train", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert shown in line


def test_an_earlier_run_is_not_overwritten(tmp_path):
    (tmp_path / "log.jsonl").write_text("precious")
    assert main(["train", "--out", str(tmp_path)]) == 2
    assert (tmp_path / "log.jsonl").read_text() == "precious"


def test_a_log_is_strict_json_and_survives_a_cut_line(tmp_path):
    path = tmp_path / "log.jsonl"
    log = RunLog(path)
    log.write("training", loss=float("nan"))
    log.close()
    path.write_text(path.read_text() + '{"event": "trai')
    assert [record.get("loss", "absent") for record in read_log(path)] == ["absent", None]
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="version 2"):
        read_log(path)
