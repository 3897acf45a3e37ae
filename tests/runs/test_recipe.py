"""What keeps recorded runs valid: the mathematics, the defaults and the keys stay as they were."""

from dataclasses import MISSING, fields

import pytest
import torch

from coregate import PromptClassifier, Settings, Split, few_shot
from coregate.classifier.registry import lookup
from coregate.classifier.settings import DEFAULT_EPOCHS, IGATE_RATE
from coregate.experiments import igate_settings
from coregate.runs import Curve, Osgr, Run, RunStore
from coregate.runs.jobs import RECIPE
from coregate.utils.files import project_root
from coregate.utils.metrics import classification_metrics
from support import ROOT, in_process

# Four steps on DistilGPT-2 under recipe 1. If they move, raise RECIPE or undo the change.
LOSSES = {
    "softprompt": [6.9441, 5.9663, 5.3342, 5.3572],
    "p-tuning": [7.9486, 7.1079, 4.5886, 4.2436],
    "prefix": [11.5326, 6.6989, 4.6675, 3.7697],
}


@pytest.mark.parametrize("prompt", LOSSES)
def test_a_short_run_s_losses_are_pinned(make, sample, prompt):
    model = make(prompt, "distilbert/distilgpt2", sequence_size=2, steps=4, batch_size=4)
    losses = [step["loss"] for step in model.fit(sample.train).history]
    assert (RECIPE, losses) == (1, pytest.approx(LOSSES[prompt], abs=5e-3))


# Three steps on DistilRoBERTa with a trained gate and backbone.
MASKED_LOSSES = {
    "p-tuning": [1.2206, 1.5061, 1.2597],
    "dart": [1.3405, 1.7211, 1.5495],
}


@pytest.mark.parametrize("method", MASKED_LOSSES)
def test_a_short_masked_run_s_losses_are_pinned(method):
    task = few_shot("sample-paraphrase", Split(13, shots=4))
    options = {"gate": "trained", "steps": 3, "precision": "fp32"}
    settings = igate_settings(
        "quick", "distilbert/distilroberta-base", task.name, method, **options
    )
    model = PromptClassifier(**vars(settings), device="cpu", progress=False)
    for module in model.backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # its draws differ between processors
    losses = [step["loss"] for step in model.fit(task.train).history]
    assert (RECIPE, losses) == (1, pytest.approx(MASKED_LOSSES[method], abs=5e-3))


def test_the_defaults_that_keys_leave_out_are_pinned():
    pinned = {
        "label_column": "label",
        "prompt": "p-tuning",
        "prefix_length": 5,
        "sequence_size": 1,
        "sampling": "standard",
        "similarity_model": "sentence-transformers/all-MiniLM-L6-v2",
        "epochs": None,
        "steps": None,
        "eval_every": None,
        "batch_size": 32,
        "learning_rate": None,
        "max_length": 256,
        "seed": 0,
        "precision": "auto",
        "gate": "none",
        "train_backbone": False,
        "backbone_learning_rate": 1e-5,
        "dev_metric": "accuracy",
        "patience": None,
        "fluency_weight": 0.5,
        "fluency_masking": 0.1,
        "objective": "core",
        "rotate_prefix": False,
        "loss": "cross-entropy",
        "context": "full",
        "tokenization": "joined",
        "start_token": False,
        "phrase_scoring": "sum",
    }
    assert {f.name: f.default for f in fields(Settings) if f.default is not MISSING} == pinned
    assert (DEFAULT_EPOCHS, IGATE_RATE) == (30, 5e-5)
    rates = {"softprompt": 2e-2, "p-tuning": 4e-4, "prefix": 2e-4}
    assert {name: lookup("prompt", name).learning_rate for name in rates} == rates


def test_every_committed_run_is_found_by_its_key_and_scores_as_stored(tmp_path):
    # Its runs' keys hold the code of the samplers that this notebook registers.
    notebook = ROOT / "notebooks" / "beyond_partner_labels.ipynb"
    assert not in_process(notebook, tmp_path, runs_dir=None)[1]
    store = RunStore(project_root() / "figures" / "runs")
    runs = [r for r in store if r.kind == "run" and not r.data["name"].startswith("sample")]
    assert runs
    for run in runs:
        osgr = Osgr(**run.config["osgr"]) if "osgr" in run.config else None
        asked = Run(
            run.config["task"],
            run.settings,
            holdout=run.config["holdout"],
            curve=Curve(**run.config["curve"]) if "curve" in run.config else None,
            split=run.split,
            draw=run.draw,
            osgr=osgr,
        )
        assert store.get(asked).history == run.history
        scores = classification_metrics(run.predictions, run.labels, len(run.data["classes"]))
        assert scores.items() <= run.metrics.items()
