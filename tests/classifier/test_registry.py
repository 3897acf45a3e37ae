"""Gates, prompts, samplers, losses and tasks of a user's own."""

import importlib
import json
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import coregate
import support
from coregate import PromptClassifier, Split, Task, report
from coregate.classifier import folder as saved
from coregate.classifier import registry
from coregate.experiments import core_run, core_settings, igate_settings
from coregate.experiments.igate import igate_run
from coregate.runs import Executor, Run, RunStore, sweep
from support import TEMPLATES, gradient, relative_error, weights


def forget():
    registry._users.clear()


def mean_pool(version=1, dropout=0.0):
    @coregate.register("gate", "mean-pool", version=version)
    class MeanPool(nn.Module):  # local, so that it travels by value, as a notebook's does
        def __init__(self, width):
            super().__init__()
            self.dense = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, width))

        def forward(self, examples):
            return self.dense(torch.stack([words.mean(0) for words in examples])).sigmoid()

    return MeanPool


@pytest.mark.parametrize("architecture", ["gpt2", "roberta"])
def test_a_registered_gate_trains_saves_and_loads(make, rows, tmp_path, architecture):
    mean_pool(dropout=0.5)
    model = make(model=architecture, gate="mean-pool", steps=2)
    before = weights(model.gate)
    model.fit(rows).save(tmp_path)
    assert not weights(model.gate).equal(before)
    rerun = mean_pool(dropout=0.5)  # as when a cell is executed again
    loaded = PromptClassifier.load(tmp_path, device="cpu")
    assert isinstance(loaded.gate, rerun)
    assert loaded.predict_proba(rows).equals(model.predict_proba(rows))  # with its dropout off


def test_load_names_an_entry_that_is_missing_or_of_another_version(make, tmp_path):
    mean_pool()
    make(gate="mean-pool").save(tmp_path)
    mean_pool(version=2)
    with pytest.raises(ValueError, match="gate 'mean-pool', which is registered at version 2"):
        PromptClassifier.load(tmp_path)
    forget()
    with pytest.raises(ValueError, match="gate 'mean-pool', which is not registered"):
        PromptClassifier.load(tmp_path)


CELL = """
import torch
SCALE, seen = 2, []
def scaled(losses):
    return SCALE * losses
@coregate.register("loss", "mine")
def mine(logits, targets, smoothing=0.1):
    seen.append(len(targets))
    return scaled(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
"""


def run_cell(source):
    support.run_cell(source, namespace := {"coregate": coregate, "__name__": "cell"})
    return namespace


@pytest.mark.parametrize(
    ("old", "new", "applies"),
    [
        ("SCALE * losses", "SCALE  *  losses  # a comment", True),
        ("import torch", "\n\nimport torch\nUNUSED = 1", True),
        ("return scaled(", "return 1 + scaled(", False),
        ("SCALE * losses", "SCALE + losses", False),
        ("= 2,", "= 3,", False),
        ("=0.1", "=0.2", False),
    ],
)
def test_an_entry_s_code_decides_whether_a_record_and_a_saved_model_apply(
    make, rows, tmp_path, old, new, applies
):
    run_cell(CELL)
    run = Run("sample-nli", (model := make(loss="mine", steps=1)).settings)
    key = run.key
    model.fit(rows).save(tmp_path)
    assert run.key == key  # though its log has grown
    run_cell(CELL.replace(old, new))
    assert (run.key == key) == applies
    with nullcontext() if applies else pytest.raises(ValueError, match="code of the loss 'mine'"):
        PromptClassifier.load(tmp_path)
    assert PromptClassifier.load(tmp_path, check_code=False).predict(rows) == model.predict(rows)


@pytest.mark.parametrize("gate", ["none", "trained"])
def test_save_refuses_a_module_that_the_settings_could_not_rebuild(make, tmp_path, gate):
    model = make(gate=gate)
    model.gate = mean_pool()(32)
    with pytest.raises(ValueError, match=r"its gate \(MeanPool\) is not the one.*register"):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_load_leaves_no_stored_weights_unused(make, tmp_path):
    make(gate="trained").save(tmp_path)
    manifest = json.loads((tmp_path / saved.MANIFEST).read_text())
    manifest["settings"]["gate"] = "none"  # as after setting model.gate by hand in the release
    (tmp_path / saved.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="holds the weights of a gate that its settings do not"):
        PromptClassifier.load(tmp_path)


def test_a_registered_prompt_fills_the_soft_slots(make, rows, tmp_path):
    @coregate.register("prompt", "low-rank")
    class LowRank(nn.Module):
        def __init__(self, slots, width):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(slots, 2)), nn.Linear(2, width)

        def forward(self):
            return self.b(self.a)

    model = make("low-rank", template=TEMPLATES["softprompt"], steps=2).fit(rows)
    plain = make("softprompt")
    plain.prompt.load_state_dict({"vectors": model.prompt()})
    assert plain.predict_proba(rows).equals(model.predict_proba(rows))
    model.save(tmp_path)
    assert weights(PromptClassifier.load(tmp_path).prompt).equal(weights(model.prompt))
    assert core_settings("cpu", "model", "cb", "low-rank").template == TEMPLATES["softprompt"]


@pytest.mark.parametrize("architecture", ["gpt2", "roberta"])
def test_a_registered_loss_gives_the_gradient(make, rows, architecture):
    @coregate.register("loss", "doubled")
    def doubled(logits, targets):
        return 2 * nn.functional.cross_entropy(logits, targets, reduction="none")

    ours, plain = make(model=architecture, loss="doubled"), make(model=architecture)
    assert ours.backward(rows) == pytest.approx(2 * plain.backward(rows))
    assert relative_error(gradient(ours), 2 * gradient(plain)) < 1e-5


def test_a_registered_sampler_orders_the_batches(make, rows):
    @coregate.register("sampler", "by-label")
    def by_label(rows, batch_size, rng):
        yield np.argsort(rows.labels, kind="stable")[:batch_size]

    model = make(sampling="by-label", steps=2, batch_size=4).fit(rows)
    assert model.batches == [sorted(range(7), key=lambda i: rows[i]["label"])[:4]] * 2


class OneNumber(nn.Module):
    def __init__(self, *_):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, *_):
        return self.weight


@pytest.mark.parametrize(
    ("kind", "target", "message"),
    [
        ("gate", OneNumber, r"one weight for each example and channel: \(7, 32\)"),
        ("prompt", OneNumber, r"one vector for each soft slot, \(3, 32\)"),
        ("loss", nn.functional.cross_entropy, "one value for each target"),
        ("sampler", lambda *_: [[0, 7]], "row numbers from 0 to 6"),
        ("sampler", lambda *_: [], "an epoch without any batch"),
    ],
)
def test_a_faulty_entry_is_named_before_any_step(make, rows, kind, target, message):
    coregate.register(kind, "faulty")(target)
    options = {registry.KINDS[kind]: "faulty", "template": TEMPLATES["softprompt"], "steps": 1}
    with pytest.raises(ValueError, match=message):
        make(**options).fit(rows, on_step=lambda _: pytest.fail("stepped"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gate", "trained"), "built-in gate"),
        (("loss", "cross-entropy"), "built-in loss"),
        (("gates", "mine"), "Did you mean 'gate'"),
        (("gate", "../mine"), "letters, digits"),
    ],
)
def test_a_bad_name_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        coregate.register(*arguments)


def test_an_entry_enters_the_key_travels_to_a_worker_and_its_record_opens_without_it(
    make, tmp_path
):
    mean_pool()
    run = Run("sample-nli", make(gate="mean-pool", steps=1).settings)
    (record,) = sweep([run], tmp_path, executor=Executor("local", 1), device="cpu")
    assert record.config["registered"] == registry.identities(run.settings)
    key = run.key
    mean_pool(version=2)
    assert run.key != key
    forget()
    assert list(report.results(list(RunStore(tmp_path)))["gate"]) == ["mean-pool"]


@pytest.mark.parametrize("fields", [["premise"], ["premise", "hypothesis"]])
def test_a_user_s_task_goes_wherever_a_name_does(tiny, sample, tmp_path, fields):
    rows = [row | {"label": ["yes", "no", "maybe"][row["label"]]} for row in sample.train]
    task = Task.from_rows("mine", rows, rows[:9], fields=fields, labels=["yes", "no", "maybe"])
    runs = [
        core_run("quick", tiny["gpt2"], task, "prefix", sequence_size=2),
        igate_run("quick", tiny["roberta"], task, "p-tuning", Split(13, 2), gate="trained"),
        igate_run("quick", tiny["roberta"], task, "lm-bff", Split(13, 2)),
    ]
    for record in sweep(runs, tmp_path):
        assert list(record.settings.label_words.values()) == task.labels
        assert all(f"{{{field}" in record.settings.template for field in fields)


def test_a_built_in_task_has_the_same_settings_as_its_name(sample):
    for settings, method in ((core_settings, "prefix"), (igate_settings, "p-tuning")):
        assert settings("cpu", "m", sample, method) == settings("cpu", "m", sample.name, method)
    assert core_settings("cpu", "m", replace(sample, name="mine"), "prefix").label_words[0] == (
        "entailment"
    )


def identity():
    return registry._users["loss", "mine"].digest()


@pytest.mark.parametrize(
    ("above", "within"),
    [
        ("import helpers.scaling as helper", "return helper.scale()"),
        ("import helpers.scaling", "return helpers.scaling.scale()"),
        ("from helpers import scaling", "return scaling.scale()"),
        ("", "from helpers.scaling import scale; return scale()"),
        ("", "from helpers import scaling; return scaling.scale()"),
    ],
)
def test_a_function_in_a_user_s_module_is_part_of_an_entry(tmp_path, monkeypatch, above, within):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "__init__.py").touch()
    file = tmp_path / "helpers" / "scaling.py"
    file.write_text("def scale():\n    return 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("helpers", "helpers.scaling"):
        sys.modules.pop(name, None)
    run_cell(f'{above}\n@coregate.register("loss", "mine")\ndef mine():\n    {within}')
    before = identity()
    for source, same in [("return 2\nUNUSED = 1", True), ("return 30", False)]:
        file.write_text(f"def scale():\n    {source}\n")
        importlib.reload(sys.modules["helpers.scaling"])
        assert (identity() == before) == same


@pytest.mark.parametrize(
    ("start", "counting"),
    [
        ("calls = 1", "global calls; calls += 1"),
        ("calls = [1]", "calls[0] += 1"),
        ("calls = [1]", "calls.append(2)"),
        ("stats = {'calls': 1, 'scale': 5}", "stats['calls'] += 1"),
        ("class Stats:\n    calls = 1", "Stats.calls += 1"),
    ],
)
def test_counting_its_calls_does_not_change_an_entry_but_another_start_does(start, counting):
    cell = f'{start}\n@coregate.register("loss", "mine")\ndef mine():\n    {counting}'
    namespace, before = run_cell(cell), identity()
    namespace["mine"]()
    assert identity() == before
    if "stats" in namespace:
        namespace["stats"]["scale"] = 6
        assert identity() != before
    run_cell(cell.replace("1", "7", 1))
    assert identity() != before


@pytest.mark.parametrize(
    ("start", "use", "change"),
    [
        ("import argparse; config = argparse.Namespace(a=1)", "config.a", "config.a = 2"),
        ("import peft; config = peft.LoraConfig(r=4)", "config", "config.r = 8"),
        ("import pandas; table = pandas.DataFrame([1])", "table", "table.iloc[0, 0] = 2"),
        ("class Config:\n    _SCALE = 1", "Config._SCALE", "Config._SCALE = 2"),
        ("config = {}", "config.get('a')", "config['a'] = 2"),
        ("heat = 1", "x.heat *= heat", "heat = 2"),
        ("import numpy as np; size = 1", "np.append(x, size)", "size = 2"),
    ],
)
def test_any_value_that_an_entry_reads_is_part_of_it(start, use, change):
    namespace = run_cell(f'{start}\n@coregate.register("loss", "mine")\ndef mine(x):\n    {use}')
    before = identity()
    exec(change, namespace)
    assert identity() != before


def test_a_module_that_is_edited_and_not_reloaded_does_not_pass_for_the_new_code(
    tmp_path, monkeypatch
):
    (file := tmp_path / "edited.py").write_text("def scale():\n    return 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    run_cell('import edited\n@coregate.register("loss", "mine")\ndef mine():\n    edited.scale()')
    file.write_text("def scale():\n    return 30\n")
    still_old = identity()
    importlib.reload(sys.modules["edited"])
    assert identity() != still_old


def test_an_ordinary_entry_has_the_digest_under_which_0_2_0_stored_its_records():
    run_cell(CELL)
    assert identity() == "2c13c7d9362b357a"
