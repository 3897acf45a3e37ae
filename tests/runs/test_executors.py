"""Sweeps that share a store, workers that fail or die, and the executors' settings."""

import errno
import gc
import multiprocessing
import os
import shlex
import signal
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from coregate import load_task
from coregate.classifier.engine import loading
from coregate.runs import Executor, Measurement, Run, RunStore, SweepError, sweep, workers
from coregate.runs.pools import LocalPool, SlurmPool
from coregate.runs.record import read_record
from coregate.runs.work import Work
from coregate.utils.locks import try_lock

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def runs(make):
    def build(model="gpt2", seeds=(0,), **options):
        settings = make("softprompt", model, steps=2, batch_size=4, **options).settings
        return [Run("sample-nli", replace(settings, seed=seed)) for seed in seeds]

    return build


def logged(diary, name, deaths=0, fails=False, seconds=0.0):
    """A measurement that notes each attempt in the file `diary`, and may die or fail."""

    def measure(task):
        with diary.open("a") as file:
            file.write(f"{name}\n")
        time.sleep(seconds)
        if diary.read_text().split().count(name) <= deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        if fails:
            print("Some output of its own.")
            raise ZeroDivisionError(f"{name} went wrong")
        return {"name": name}

    return Measurement("sample-nli", name, measure)


def results(records):
    return [replace(record, provenance={}) for record in records]


class ForkedPool:
    """Real processes, without the seconds that a new interpreter takes to import torch."""

    size, longest_pause = 2, 0.02

    def __init__(self, logs, command, *_):
        self.logs, self.arguments, self.processes = logs, command[-2:], []

    def start(self, count):
        for _ in range(count):
            self.processes.append(FORK.Process(target=workers.worker, args=self.arguments))
            self.processes[-1].start()

    def alive(self):
        return sum(process.is_alive() for process in self.processes)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


@pytest.fixture
def forked(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "LocalPool", ForkedPool)
    return partial(sweep, runs_dir=tmp_path / "runs", executor="local", progress=False)


def test_local_workers_give_the_records_of_an_inline_sweep(runs, tmp_path):
    jobs = [*runs(seeds=range(3)), logged(tmp_path / "diary", "once", deaths=1)]
    found = sweep(jobs, tmp_path / "a b", executor=Executor("local", 2), device="cpu")
    assert found[-1].metrics == {"name": "once"}
    for ours, inline in zip(found, sweep(jobs[:3], tmp_path / "inline"), strict=False):
        assert (ours.predictions, ours.config) == (inline.predictions, inline.config)
        assert ours.metrics == pytest.approx(inline.metrics, rel=1e-4)
    assert sorted(path.suffix for path in (tmp_path / "a b").iterdir()) == [".json"] * 4


def test_a_failure_comes_with_its_log_after_the_others_have_finished(forked, tmp_path):
    job = partial(logged, tmp_path / "diary")
    with pytest.raises(SweepError, match=r"(?s)1 of 3 failed.*bad went wrong"):
        forked([job("bad", fails=True), job("a"), job("b", deaths=2)])
    attempts = sorted((tmp_path / "diary").read_text().split())
    assert attempts == ["a", "b", "b", "b", "bad"]
    assert {record.metrics["name"] for record in RunStore(tmp_path / "runs")} == {"a", "b"}
    assert len(list((tmp_path / "runs").glob("sweep-*/*.log"))) == 1

    forked([job("bad"), job("a")])  # mended; only it runs again
    assert (tmp_path / "diary").read_text().split()[len(attempts) :] == ["bad"]


def test_a_job_that_kills_every_worker_goes_last_and_is_given_up(forked, tmp_path):
    job = partial(logged, tmp_path / "diary")
    with pytest.raises(SweepError, match=r"1 jobs are left, such as .*deadly"):
        forked([job("deadly", deaths=99), *map(job, "abcdefgh")])
    assert len(list(RunStore(tmp_path / "runs"))) == 8


def test_no_lock_file_stays_beside_a_record(forked, tmp_path, monkeypatch):
    def lock_the_finished(task):
        """Leave what a worker leaves if it is stopped while it looks at a finished job."""
        (record,) = (tmp_path / "runs").glob("*.json")
        record.with_name(f".{record.stem}.lock").touch()
        return {"locked": record.stem}

    monkeypatch.setattr(ForkedPool, "size", 1)
    forked([logged(tmp_path / "diary", "a"), Measurement("sample-nli", "b", lock_the_finished)])
    assert [path.suffix for path in (tmp_path / "runs").iterdir()] == [".json"] * 2


def test_without_locks_only_one_may_work(forked, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    jobs = [logged(tmp_path / "diary", "a")]
    with pytest.raises(ValueError, match="has no locks"):
        forked(jobs)
    assert forked(jobs, executor="inline")[0].metrics == {"name": "a"}


def test_workers_that_cannot_start_are_not_started_for_ever(forked, tmp_path, monkeypatch):
    monkeypatch.setattr("coregate.runs.workers.worker", lambda *_: None)
    with pytest.raises(SweepError, match=r"(?s)keep ending with nothing done.*workers share"):
        forked([logged(tmp_path / "diary", "a")])


def test_workers_check_a_record_and_leave_it(forked, tmp_path, capsys):
    def job(value):
        (file := tmp_path / "value").write_text(str(value))  # which no key can notice
        return Measurement("sample-nli", "value", lambda task: {"value": int(file.read_text())})

    forked([job(1)])
    assert forked([job(2)], retrain=True)[0].metrics == {"value": 2}
    assert "differs from its record in value" in capsys.readouterr().out
    assert [record.metrics for record in RunStore(tmp_path / "runs")] == [{"value": 1}]


def test_a_job_that_cannot_travel_is_refused(forked):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to a worker"):
        forked([Measurement("sample-nli", "locked", lambda task: {"locked": lock.locked()})])


@pytest.mark.parametrize(
    ("other", "executor"),
    [(FORK.Process, "inline"), (FORK.Process, "local"), (threading.Thread, "inline")],
)
def test_two_sweeps_at_once_share_the_work(forked, tmp_path, other, executor):
    names = list("abcdef")
    jobs = [logged(tmp_path / "diary", name, seconds=0.1) for name in names]
    second = other(target=sweep, args=(jobs, tmp_path / "runs"), kwargs={"progress": False})
    second.start()
    assert [record.metrics["name"] for record in forked(jobs, executor=executor)] == names
    second.join()
    assert sorted((tmp_path / "diary").read_text().split()) == names
    assert len(list((tmp_path / "runs").iterdir())) == len(names)


def test_a_sweep_waits_for_another_s_job_and_takes_it_over_when_that_dies(tmp_path, capsys):
    diary = tmp_path / "diary"
    job = logged(diary, "a", deaths=1, seconds=0.7)
    doomed = FORK.Process(target=sweep, args=([job], tmp_path / "runs"))
    doomed.start()
    while not diary.exists():
        time.sleep(0.01)
    assert sweep([job], tmp_path / "runs")[0].metrics == {"name": "a"}
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL
    assert "Waiting for 1 that another sweep has in hand" in capsys.readouterr().out


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    def count():
        for _ in range(300):
            with try_lock(tmp_path / "lock", keep_file=True) as ours:
                if ours:
                    (tmp_path / "inside").touch(exist_ok=False)
                    (tmp_path / "inside").unlink()

    rivals = [FORK.Process(target=count) for _ in range(4)]
    for rival in rivals:
        rival.start()
    assert [rival.join() or rival.exitcode for rival in rivals] == [0] * 4
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_inline_a_failure_keeps_its_type_and_stops_no_other_job(tmp_path, capsys):
    job = partial(logged, tmp_path / "diary")
    with pytest.raises(ZeroDivisionError, match=r"(?s)a went wrong.*2 of 3 failed"):
        sweep([job("a", fails=True), job("b"), job("c", fails=True)], tmp_path / "runs")
    assert [record.metrics for record in RunStore(tmp_path / "runs")] == [{"name": "b"}]
    assert "c went wrong" in capsys.readouterr().out


def test_a_frozen_backbone_is_loaded_once_and_carries_nothing_over(runs, tmp_path, monkeypatch):
    first, other, trained = (
        runs(seeds=[0, 1]),
        runs("llama"),
        runs(seeds=[0, 1], train_backbone=True),
    )
    jobs = [first[0], *other, *trained, first[1], *runs(gate="trained")]
    alone = [sweep([job], tmp_path / "alone")[0] for job in jobs]

    def load(auto, name, **options):
        loads.extend([name] * ("dtype" in options))
        return really_load(auto, name, **options)

    really_load, loads = loading._load, []
    monkeypatch.setattr(loading, "_load", load)
    assert results(sweep(jobs, tmp_path / "together")) == results(alone)
    assert len(loads) == 2 + len(trained)


@pytest.mark.parametrize(
    ("visible", "gpus", "device", "expected"),
    [
        (None, 2, "auto", ["0", "1"]),
        ("5,GPU-a", 2, "cuda", ["5", "GPU-a"]),
        ("5,6", 2, "cuda:1", ["5,6"]),
        (None, 0, "auto", [None] * 4),
    ],
)
def test_local_workers_share_out_gpus_and_cores(
    tmp_path, monkeypatch, visible, gpus, device, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    pool = LocalPool(tmp_path, [], None, device)
    each = [pool.environment(slot) for slot in range(pool.size)]
    assert [variables.get("CUDA_VISIBLE_DEVICES") for variables in each] == expected
    assert each[0]["OMP_NUM_THREADS"] == str(16 // len(expected))


def test_slurm_defaults_give_way_to_other_ways_of_asking():
    given = {"gres": "gpu:a100:1", "mem": None, "time": 60}
    found = Executor("slurm", slurm=given).slurm_settings()
    assert found == {"gres": "gpu:a100:1", "time": 60, "cpus_per_task": 4}
    assert "gpus_per_node" not in Executor("slurm", slurm={"gpus_per_node": 0}).slurm_settings()


def test_a_job_that_asks_for_a_gpu_must_use_it():
    asked = [{}, {"gres": "gpu:1"}, {"gpus_per_node": 0}]
    assert [Executor("slurm", slurm=s).device("auto") for s in asked] == ["cuda", "cuda", "auto"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["slrum"], "Did you mean 'slurm'"),
        (["inline", 2], "needs the executor"),
        (["local", 0], "workers must be a whole number"),
        (["local", None, {"time": 5}], 'need the executor "slurm"'),
        (["slurm", None, {"partitoin": "gpu"}], "Did you mean 'partition'"),
        (["slurm", None, {"time": "4:00:00"}], "time, in minutes"),
        (["slurm", None, {"setup": "module load cuda"}], "list of strings"),
        (["slurm", None, {"comment": "a\nb"}], "one line"),
        (["slurm", None, {"additional_parameters": {"a": "b\nc"}}], "one line"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Executor(*arguments)


def test_slurm_is_needed_only_for_what_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    jobs = [logged(tmp_path / "diary", "a")]
    with pytest.raises(ValueError, match=r"needs sbatch.*login node"):
        sweep(jobs, tmp_path / "runs", executor="slurm")
    recorded = sweep(jobs, tmp_path / "runs")
    assert sweep(jobs, tmp_path / "runs", executor="slurm", device="cuda") == recorded


def test_a_failed_run_s_model_is_freed_before_the_next_job(tmp_path):
    class Model:
        pass

    def fail(task):
        model = Model()
        model.itself = model
        raise ZeroDivisionError

    def count_models(task):
        return {"models": sum(type(x).__name__ == "Model" for x in gc.get_objects())}

    jobs = [Measurement("sample-nli", job.__name__, job) for job in (fail, count_models)]
    work = Work(
        dict(zip("ab", jobs, strict=True)),
        {("sample-nli", None): load_task("sample-nli")},
        tmp_path,
        tmp_path,
        {},
    )
    failures = list(work.do_what_is_free(torch.device("cpu"), print))  # as a worker goes through it
    assert [name for name, _ in failures] == ["a"]
    assert read_record(work.path("b")).metrics == {"models": 0}


def test_slurm_starts_a_python_whose_path_has_a_space(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", "/my env/bin/python")
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", classmethod(lambda _: 2))
    executor = SlurmPool(tmp_path, print, 1, {}).executor
    assert shlex.split(executor._submitit_command_str)[0] == "/my env/bin/python"
