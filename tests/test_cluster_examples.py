"""The Slurm script, the Kubernetes manifest and the site that they run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hsgd
from tests.checkpoint.processes import descendants, killing_descendants, signal_each
from tests.commands import ON_LOOPBACK, ROOT, started, wait_until

EXAMPLES = ROOT / "examples"
#: Stand-ins for Slurm's commands, which note how they were called.
SLURM = {
    "srun": 'if [ "$STATE" != RUNNING ]; then kill -TERM $PPID; fi; exit "$STATUS"',
    "scontrol": 'if [ "$1" = show ]; then echo node1; echo node2; fi',
    "squeue": 'echo "$STATE"',
}


def batch_job(folder, status, restarts=0, state="RUNNING", **more):
    """Return the script's exit code, and its calls of Slurm's commands."""
    (calls := folder / "calls").touch()
    for name, body in SLURM.items():
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {calls}\n{body}\n')
        (folder / name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": 2, "RESTART_COUNT": restarts}
    environment = {f"SLURM_{name}": str(value) for name, value in job.items() if value} | more
    environment |= {"PATH": f"{folder}:{os.defpath}", "STATUS": str(status), "STATE": state}
    command = [EXAMPLES / "slurm_site.sh", "train.py", "--lr=1"]
    return subprocess.run(command, env=environment, timeout=20).returncode, calls.read_text()


@pytest.mark.parametrize(
    ("status", "restarts", "state", "requeues"),
    [
        (0, 0, "RUNNING", False),
        (9, 0, "RUNNING", True),
        (9, 19, "RUNNING", True),
        (9, 20, "RUNNING", False),
        (9, 0, "COMPLETING", False),
    ],
    ids=["ended", "stopped", "last restart", "no restart left", "cancelled"],
)
def test_the_slurm_script_requeues_only_while_it_should(
    tmp_path, status, restarts, state, requeues
):
    code, calls = batch_job(tmp_path, status, restarts, state)
    assert (code, "scontrol requeue 7\n" in calls) == (status, requeues)


def test_the_slurm_script_starts_nothing_past_its_bound_or_with_a_bad_one(tmp_path):
    assert batch_job(tmp_path, 0, restarts=3, MAX_RESTARTS="2") == (1, "")
    assert batch_job(tmp_path, 0, MAX_RESTARTS="many") == (2, "")


def test_torchrun_accepts_the_slurm_scripts_flags_and_waits_almost_until_the_limit(tmp_path):
    from torch.distributed.run import parse_args

    flags = parse_args(re.search(r"torchrun (.*)", batch_job(tmp_path, 0)[1])[1].split())
    notice = int(re.search(r"--signal=TERM@(\d+)", (EXAMPLES / "slurm_site.sh").read_text())[1])
    assert notice - 30 < flags.shutdown_timeout < notice
    assert (flags.nnodes, flags.rdzv_endpoint) == ("2", "node1:20007")
    assert (flags.training_script, flags.training_script_args) == ("train.py", ["--lr=1"])


def pod():
    import yaml

    _, job = yaml.safe_load_all((EXAMPLES / "kubernetes_site.yaml").read_text())
    return job["spec"]["template"]["spec"]


def test_the_pod_outlasts_torchruns_wait_and_saves_to_its_volume():
    from torch.distributed.run import parse_args

    (container,) = pod()["containers"]
    flags = parse_args(container["command"][1:] + container["args"])
    assert 30 < flags.shutdown_timeout < pod()["terminationGracePeriodSeconds"]
    assert (EXAMPLES / flags.training_script).exists()
    (volume,) = (each["name"] for each in pod()["volumes"] if "persistentVolumeClaim" in each)
    (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume)
    assert Path(flags.training_script_args[2]).is_relative_to(mount)


@pytest.mark.slow
def test_the_pods_command_saves_as_pid_1_and_its_successors_end_the_run(tmp_path):
    as_pid_1 = "unshare", "--pid", "--fork", "--mount-proc"
    if subprocess.run(["env", *as_pid_1, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    (container,) = pod()["containers"]
    program, *flags = (each for each in container["command"] if each != "--standalone")
    torchrun = Path(sys.executable).with_name(program), *flags, *ON_LOOPBACK, "--nproc-per-node=2"
    site = container["args"][0], tmp_path / "store", "lima", tmp_path / "saved"

    def run_pod(epochs, is_evicted=False):
        command = *as_pid_1, *torchrun, *site, epochs
        with started(*command, cwd=EXAMPLES) as job, killing_descendants(job):
            if is_evicted:
                wait_until(lambda: any(tmp_path.glob("store/rounds/*")) or job.poll())
                signal_each(descendants(job.pid)[:1])
            output, errors = job.communicate(timeout=200)
        assert (job.returncode != 0) == is_evicted, errors
        return [int(step) for step in re.findall(r"at step (\d+)", output)], output

    (*_, saved_at), output = run_pod(10**5, is_evicted=True)
    assert "Stopped by a signal" in output
    (resumed_at, *_, ended_at), _ = run_pod(epochs := saved_at // 64 + 6)
    assert 0 < saved_at == resumed_at < ended_at
    status = (run := hsgd.Run(tmp_path / "store")).status()
    assert (status.state, status.samples) == ("finished", epochs * 4096)
    torch.testing.assert_close(run.model()["weight"], torch.ones(1, 8), atol=0.02, rtol=0)
    assert run_pod(epochs)[0] == [ended_at, ended_at]
