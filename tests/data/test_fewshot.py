"""Few-shot splits, the records of runs on them, and intervals over splits."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from coregate import PromptClassifier, Settings, Split, few_shot, load_task, report
from coregate.classifier.encoding import Encoder
from coregate.classifier.engine.loading import inspect_model
from coregate.data.catalog import BENCHMARKS
from coregate.data.splits import SPLIT_SEEDS, with_variants
from coregate.experiments import Cell, Experiment, igate_settings
from coregate.experiments.igate import CLOZES, METHODS
from coregate.runs import Record, Run, RunStore, sweep
from coregate.utils.metrics import classification_metrics

ROBERTA = "distilbert/distilroberta-base"  # it has RoBERTa-large's tokenizer
LABELS = [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("name", ["mrpc", "rte"])
def test_drawn_splits_equal_lm_bff_s_row_for_row(benchmarks, name):
    whole = load_task(name, benchmarks)
    for seed in SPLIT_SEEDS:
        drawn, stored = few_shot(whole, seed), few_shot(name, seed, benchmarks)
        for part in ("train", "dev"):
            for column in ("idx", "label"):
                assert list(drawn.splits[part][column]) == list(stored.splits[part][column])
        # SuperGLUE's RTE lacks some quotation marks that LM-BFF's files have.
        assert name == "rte" or drawn.fingerprint == stored.fingerprint


def test_stored_splits_make_a_partial_training_set_irrelevant(benchmarks):
    if load_task("qnli", benchmarks).name == "qnli":
        pytest.skip("needs a partial copy of QNLI")
    assert few_shot("qnli", 13, benchmarks).name == "qnli"
    with pytest.raises(ValueError, match=r"partial.*qnli@"):
        Run("qnli", igate_settings("cpu", ROBERTA, "qnli", "dart"), split=Split(1)).load(benchmarks)


def test_lm_bff_s_own_folders_are_read_and_checked(benchmarks, tmp_path):
    shutil.copytree(benchmarks / "raw" / "QQP", tmp_path / "QQP")
    shutil.copy(tmp_path / "QQP" / "train.tsv", tmp_path / "QQP" / "dev.tsv")
    folder = tmp_path / "k-shot" / "QQP" / "16-13"
    folder.mkdir(parents=True)
    shutil.copy(tmp_path / "QQP" / "train.tsv", folder)
    with pytest.raises(ValueError, match=r"16-13 needs a dev file .* 16 rows of each class"):
        few_shot("qqp", 13, tmp_path)
    shutil.copy(folder / "train.tsv", folder / "dev.tsv")
    found, expected = (few_shot("qqp", 13, root).train for root in (tmp_path, benchmarks))
    assert list(found["question1"]) == list(expected["question1"])


def test_a_split_is_balanced_disjoint_and_keeps_one_test_sample(sample):
    a, b = (few_shot(sample, Split(seed, shots=5, test_rows=20)) for seed in (13, 21))
    for part in (a.train, a.dev):
        assert np.bincount(list(part["label"])).tolist() == [5, 5, 5]
    pairs = [(row["premise"], row["hypothesis"]) for part in a.splits.values() for row in part]
    assert len(set(pairs)) == 15 + 15 + 20
    assert a.fingerprint != b.fingerprint
    assert a.test_fingerprint == b.test_fingerprint != sample.test_fingerprint


def test_a_class_too_small_for_its_shots_is_refused(sample):
    with pytest.raises(ValueError, match=r"class 'entailment' .* 29 training rows.* need 32"):
        few_shot(sample, 13)
    with pytest.raises(ValueError, match="shots must be a whole number"):
        Split(13, shots=0)
    with pytest.raises(ValueError, match="no dev rows"):
        _ = sample.dev


def test_lm_bff_s_variants_of_a_text():
    row = with_variants({"a": " The UN met. ", "b": ""}, ["a", "b"])
    assert (row["a_shortened"], row["a_lowered"]) == ("The UN met", "the UN met.")
    assert (row["b_shortened"], row["b_lowered"]) == ("", "")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CLOZES)
def test_every_template_suits_roberta(name, method):
    config, tokenizer = inspect_model(ROBERTA)
    settings = igate_settings("paper", ROBERTA, name, method, gate="trained")
    encoder = Encoder(settings, tokenizer, config)
    assert len(encoder.template.columns) == 2
    assert encoder.slots == {"lm-bff": 0, "dart": 2, "p-tuning": CLOZES[name].slots}[method]


@pytest.mark.parametrize("name", ["mrpc", "qqp", "qnli"])
def test_the_cost_estimate_knows_the_real_lengths(benchmarks, name):
    config, tokenizer = inspect_model(ROBERTA)
    encoder = Encoder(igate_settings("paper", ROBERTA, name, "p-tuning"), tokenizer, config)
    rows = few_shot(name, Split(13, test_rows=1000), benchmarks).validation.to_list()
    mean = np.mean([len(example.ids) for example in encoder.encode(rows)])
    assert mean == pytest.approx(BENCHMARKS[name].tokens, rel=0.15)


@pytest.fixture
def gated(tiny):
    template = "{sentence1_shortened}{answer}{soft}{soft} {sentence2}"
    options = {"gate": "no-sigmoid", "train_backbone": True, "precision": "fp32"}
    options |= {"prompt": "softprompt", "steps": 3, "eval_every": 1, "batch_size": 4}
    settings = Settings(tiny["roberta"], template, {0: "no", 1: "yes"}, **options)
    return Run("sample-paraphrase", settings, split=Split(13, shots=4, test_rows=20))


def test_a_gated_run_s_record_holds_what_its_model_does(gated, tmp_path):
    (record,) = sweep([gated], tmp_path, progress=False)
    assert RunStore(tmp_path).get(gated) == record
    assert (record.split, record.data["rows"]) == (gated.split, {"train": 8, "dev": 8, "test": 20})
    assert "prompt" not in record.probes

    task = few_shot(gated.task, gated.split)
    model = PromptClassifier(**vars(gated.settings), progress=False).fit(task.train, task.dev)
    assert record.predictions == model.predict(task.validation)
    dev = classification_metrics(model.predict(task.dev), list(task.dev["label"]), 2)
    assert record.metrics["dev_score"] == dev["accuracy"]

    probes, values = record.probes["gate"], model.gate_values(task.validation)
    np.testing.assert_allclose(probes["values"], values[probes["rows"]], atol=1e-5)
    np.testing.assert_allclose(probes["std"], values.std(0), atol=1e-5)
    own = model.predict_proba(task.validation)
    averaged = model.predict_proba(task.validation, gate_values=values.mean(0))
    assert probes["averaged"]["predictions"] == list(averaged.idxmax(axis=1))
    moved = (averaged - own).abs().max(axis=None)
    assert probes["averaged"]["largest_move"] == pytest.approx(moved, abs=1e-5)
    assert probes["swapped"]["largest_move"] > 1e-4

    row = with_variants(load_task(gated.task).validation[0], task.fields)
    token = model.tokenizer.encode(row["sentence1_shortened"])[0]
    word = model.backbone.get_input_embeddings().weight[token].detach().numpy()
    vector = model.prompt()[1].detach().numpy()
    for side, x in (("before", vector), ("after", vector * model.gate_values([row])[0])):
        cosine = x @ word / np.linalg.norm(x) / np.linalg.norm(word)
        assert probes["cosine"][side][1][0] == pytest.approx(cosine, abs=1e-5)


def test_a_constant_gate_changes_no_cosine_and_no_prediction(gated, tmp_path):
    run = replace(gated, settings=replace(gated.settings, gate="constant"))
    (record,) = sweep([run], tmp_path, progress=False)
    probes = record.probes["gate"]
    np.testing.assert_allclose(probes["cosine"]["before"], probes["cosine"]["after"], atol=2e-6)
    assert probes["swapped"]["predictions"] == record.predictions
    assert probes["swapped"]["largest_move"] == 0


def test_in_bf16_a_jittered_gate_shows_what_rounding_alone_does(gated, tmp_path):
    half = replace(gated, settings=replace(gated.settings, precision="bf16"))
    exact, rounded = (r.probes["gate"] for r in sweep([gated, half], tmp_path, progress=False))
    assert "jittered" not in exact
    assert 0 < rounded["jittered"]["largest_move"] < rounded["swapped"]["largest_move"]


def test_each_split_and_repeat_has_a_seed_of_its_own_and_the_arms_share_it():
    experiment, cell = Experiment("name", {"profile": "paper"}), Cell("mrpc", splits=[13, 21])
    igate = experiment.runs(cell, gate="trained")
    seeds = [run.settings.seed for run in igate]
    assert seeds == [13000, 13001, 13002, 21000, 21001, 21002]
    assert [run.settings.seed for run in experiment.runs(cell, method="dart")] == seeds
    spelled_out = {"gate": "trained", "prompt_length": 6, "learning_rate": 5e-5}
    assert experiment.runs(cell, **spelled_out) == igate


def test_the_paper_profile_has_the_published_settings():
    mrpc, qqp, rte = (
        igate_settings("paper", ROBERTA, t, "p-tuning") for t in ("mrpc", "qqp", "rte")
    )
    assert mrpc.template == " {sentence1} .{answer}" + 6 * "{soft}" + " {sentence2}"
    assert qqp.template == " {question1} ?{answer}{soft}{soft}{soft} {question2}"
    assert [(s.steps, s.eval_every, s.max_length) for s in (mrpc, qqp, rte)] == [
        (1000, 100, 128),
        (200, 20, 128),
        (1000, 100, 256),
    ]
    assert (mrpc.batch_size, mrpc.peak_rate, mrpc.backbone_learning_rate) == (8, 5e-5, 1e-5)


def test_the_key_covers_the_whole_split(gated):
    splits = [None, gated.split, Split(21, 4, 20), Split(13, 5, 20), Split(13, 4)]
    assert len({replace(gated, split=split).key for split in splits}) == len(splits)


def record(split, seed, predictions, dev=0.0, test="t", train="", **options):
    settings = Settings("model", "{soft}{a}{answer}", {0: "no", 1: "yes"}, seed=seed, **options)
    config = {"settings": settings.to_json(), "split": {"seed": split}}
    metrics = classification_metrics(predictions, LABELS, 2) | {"dev_score": dev}
    data = {"name": "toy", "fingerprint": f"{split}{train}", "test_fingerprint": test}
    return Record(1, "run", config, metrics, data, {}, predictions, LABELS)


def test_f1_on_a_case_worked_by_hand():
    metrics = classification_metrics([1, 1, 0, 0, 0, 0], LABELS, 2)
    assert (metrics["f1"], metrics["f1_always_yes"]) == pytest.approx((40, 200 / 3))
    assert classification_metrics([0, 0], [0, 0], 2)["f1"] == 0


def test_repeats_are_averaged_within_a_split_and_the_interval_is_over_splits():
    wrong = [1, 1, 0, 0, 0, 0]
    runs = [record(13, 0, LABELS), record(13, 1, wrong), record(21, 0, wrong)]
    found = report.score(runs, "f1")
    assert (found.mean, *found.by_seed) == pytest.approx((55, 70, 40))
    assert math.isnan(report.score(runs[:2], "f1").low)
    baseline = [record(21, 5, wrong), record(13, 5, wrong)]
    assert report.gain(runs, baseline, "f1").by_seed == pytest.approx((30, 0))


def test_splits_are_compared_only_on_the_same_rows():
    with pytest.raises(ValueError, match="fingerprints differ"):
        report.score([record(13, 0, LABELS), record(21, 0, LABELS, test="other")], "f1")
    with pytest.raises(ValueError, match="fingerprints differ"):
        report.gain([record(13, 0, LABELS)], [record(13, 0, LABELS, train="other")])


def test_each_split_chooses_its_setting_by_its_mean_dev_score_and_never_by_test():
    dev = {(13, 8): (90, 50), (13, 16): (75, 75), (21, 8): (60, 60), (21, 16): (60, 60)}
    runs = [
        record(split, seed, LABELS if (split, batch) == (13, 8) else [0] * 6, x, batch_size=batch)
        for (split, batch), scores in dev.items()
        for seed, x in enumerate(scores)
    ]
    chosen = [(run.split.seed, run.settings.batch_size) for run in report.best_on_dev(runs)]
    assert chosen == [(13, 16), (13, 16), (21, 8), (21, 8)]
