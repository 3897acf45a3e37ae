"""Sweeps on a real SLURM cluster, which these tests start in namespaces of their own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from coregate.runs import RunStore
from support import ROOT, execute, papermill_command

pytestmark = pytest.mark.slurm
SETTINGS = {"gpus_per_node": 0, "cpus_per_task": 1, "mem": "4G"}


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "Waited in vain."
        time.sleep(0.05)
    return found


class Cluster:
    def __init__(self, first_process, environment):
        self.first_process, self.environment = first_process, environment

    def start(self, command, folder):
        inside = ["nsenter", f"--target={self.first_process.pid}", "--net", "--uts", "--pid"]
        command = [*inside, "--mount", f"--wd={folder}", *command]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.environment, **output)

    def run(self, *command):
        return self.start(command, "/").communicate(timeout=120)[0]

    def workers(self):
        return [
            process
            for process in self.first_process.children(recursive=True)
            if process.name().startswith("python") and "submitit.core._submit" in process.cmdline()
        ]


@pytest.fixture(scope="module")
def cluster():
    needed = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"]
    if os.geteuid() or not all(map(shutil.which, needed)):
        pytest.fail(f"This needs root, and on the PATH: {', '.join(needed)}.")
    with tempfile.TemporaryDirectory() as name:  # a short path, for the sockets in it
        folder = Path(name)
        environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "HF_HUB_OFFLINE": "1"}
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        script = ["bash", ROOT / "tests" / "slurm_cluster.sh", folder]
        with subprocess.Popen([*apart, *script], env=environment) as outer:
            try:
                wait_for((folder / "ready").exists, 60)
                yield Cluster(psutil.Process(outer.pid).children()[0], environment)
            finally:
                outer.kill()


def test_a_notebook_that_loses_a_worker_gives_the_table_of_an_inline_one(cluster, tmp_path):
    notebook, options = ROOT / "notebooks" / "table1_main.ipynb", {"profile": "quick"}
    inline, queued = tmp_path / "inline", tmp_path / "on slurm"
    inline.mkdir()
    queued.mkdir()
    assert not execute(notebook, inline, **options)[1]  # which also downloads the model

    options |= {"executor": "slurm", "workers": "2", "slurm": json.dumps(SETTINGS)}
    sweep = cluster.start(papermill_command(notebook, **options), queued)
    wait_for(lambda: len(list(queued.glob("runs/.*.lock"))) == 2)
    cluster.workers()[0].kill()
    output = sweep.communicate(timeout=600)[0]
    assert sweep.returncode == 0, output

    table = "figures/quick/table1_main.csv"
    assert (queued / table).read_text() == (inline / table).read_text()
    found, expected = (list(RunStore(folder / "runs")) for folder in (queued, inline))
    assert [record.history for record in found] == [record.history for record in expected]
    wait_for(lambda: not cluster.run("squeue", "--noheader"))
    jobs = cluster.run("scontrol", "show", "jobs")
    assert "JobState=FAILED" in jobs and jobs.count("JobName=coregate") == 3  # one replacement


DRIVER = """
import json, os, sys, time
from pathlib import Path
from coregate.runs import Executor, Measurement, sweep

def measure(task):
    with open("attempts", "a") as file:
        print(os.environ["SLURM_JOB_ID"], file=file)
    if len(Path("attempts").read_text().split()) < 3:
        time.sleep(300)
    return {"restarts": os.environ["SLURM_RESTART_COUNT"]}

executor = Executor("slurm", 1, json.loads(sys.argv[1]))
print(sweep([Measurement("sample-nli", "slow", measure)], "runs", executor=executor)[0].metrics)
"""


def test_a_job_is_requeued_when_pre_empted_and_when_out_of_time(cluster, tmp_path):
    def attempts():
        return (tmp_path / "attempts").read_text().split()

    (tmp_path / "attempts").touch()
    as_if_in_a_job = ["env", "SLURM_ARRAY_JOB_ID=999", "SLURM_ARRAY_TASK_ID=9"]
    driver = [*as_if_in_a_job, sys.executable, "-c", DRIVER, json.dumps(SETTINGS)]
    sweep = cluster.start(driver, tmp_path)
    (job,) = wait_for(attempts)
    cluster.run("sbatch", "--partition=urgent", "-c", "2", "-o", "/dev/null", "--wrap", "true")
    wait_for(lambda: len(attempts()) == 2)
    cluster.run("scancel", "--signal=USR2", job)  # what SLURM sends before the time limit
    assert "{'restarts': '2'}" in sweep.communicate(timeout=300)[0]
    assert attempts() == [job] * 3


def test_settings_that_the_cluster_refuses_are_named(cluster, tmp_path):
    settings = json.dumps(SETTINGS | {"partition": "absent"})
    output = cluster.start([sys.executable, "-c", DRIVER, settings], tmp_path).communicate()[0]
    assert "ValueError: SLURM refused the jobs" in output and "invalid partition" in output
    assert not list((tmp_path / "runs").iterdir())
