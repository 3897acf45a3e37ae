"""`CoReTrainer` against sequences that are joined by hand, in plain transformers and PEFT."""

import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from coregate import CoReTrainer, SimilaritySampler
from support import ROOT, relative_error

CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "full": lambda: None,
    "lora": lambda: peft.LoraConfig(**CAUSAL, r=2, init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(**CAUSAL, num_virtual_tokens=3),
    "p-tuning": lambda: peft.PromptEncoderConfig(
        **CAUSAL, num_virtual_tokens=3, encoder_hidden_size=8
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")


def made_up_rows(count, lengths=(4, 12)):
    """Rows of unequal lengths, of which the last one to three tokens are scored."""
    generator, rows = torch.Generator().manual_seed(0), []
    for number in range(count):
        length = int(torch.randint(*lengths, (), generator=generator))
        ids = torch.randint(1, 600, (length,), generator=generator).tolist()
        scored = 1 + number % 3
        rows.append({"input_ids": ids, "labels": [-100] * (length - scored) + ids[-scored:]})
    return rows


def collator(side):
    def collate(rows):
        def padded(lists, value):
            tensors = list(map(torch.tensor, lists))
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)

        return {
            "input_ids": padded([row["input_ids"] for row in rows], 0),
            "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
            "labels": padded([row["labels"] for row in rows], -100),
        }

    return collate


def build(folder, adapter):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    torch.manual_seed(0)
    return peft.get_peft_model(model, config) if (config := ADAPTERS[adapter]()) else model


def trainable(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def trainer_for(model, rows, folder, batch, side="right", kind=CoReTrainer, more=None, **options):
    """One step of plain gradient descent at the rate 1 subtracts the gradient itself."""
    usual = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    usual |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        use_cpu=True,
        disable_tqdm=True,
        logging_steps=1,  # which gathers the loss from all processes
        **usual | (more or {}),
    )
    return kind(model=model, args=args, train_dataset=rows, data_collator=collator(side), **options)


def one_step(model, *arguments, **options):
    before = trainable(model)
    loss = trainer_for(model, *arguments, **options).train().training_loss
    return loss, before - trainable(model)


def by_hand(model, groups):
    """The mean loss over all scored tokens, and its gradient. Each row follows its own prompt."""
    has_prompt = hasattr(model, "prompt_encoder")
    backbone = model.base_model if has_prompt else model
    total = count = 0
    for group in groups:
        vectors, labels = [], []
        for row in group:
            if has_prompt:
                vectors.append(model.get_prompt(1)[0])
                labels += [-100] * len(vectors[-1])
            vectors.append(backbone.get_input_embeddings()(torch.tensor(row["input_ids"])))
            labels += row["labels"]
        logits = backbone(inputs_embeds=torch.cat(vectors)[None]).logits[0, :-1]
        total += cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label != -100 for label in labels[1:])
    weights = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(total / count, weights)
    return (total / count).item(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_step(found, expected):
    assert found[0] == pytest.approx(expected[0], abs=1e-4)
    assert relative_error(found[1], expected[1]) < 1e-4


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    ("side", "batch", "batches", "size"),
    [("right", 4, 1, 2), ("left", 5, 1, 2), ("left", 3, 2, 2), ("right", 4, 2, 3)],
)
def test_a_step_is_that_of_rows_joined_by_hand(
    tiny, tmp_path, architecture, adapter, side, batch, batches, size
):
    rows, model = made_up_rows(batch * batches), build(tiny[architecture], adapter)
    each_batch = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    groups = [own[i : i + size] for own in each_batch for i in range(0, batch, size)]
    expected = by_hand(model, groups)
    assert abs(expected[0] - by_hand(model, [[row] for row in rows])[0]) > 1e-3
    more = {"gradient_accumulation_steps": batches}
    found = one_step(model, rows, tmp_path, batch, side, more=more, sequence_size=size)
    assert_same_step(found, expected)


@pytest.mark.parametrize("adapter", ["full", "prompt"])
def test_rows_that_do_not_fit_together_get_sequences_of_their_own(tiny, tmp_path, adapter):
    rows = made_up_rows(2, lengths=(140, 150)) + made_up_rows(2)  # the model has 256 positions
    model = build(tiny["gpt2"], adapter)
    expected = by_hand(model, [rows[:1], rows[1:2], rows[2:]])
    assert_same_step(one_step(model, rows, tmp_path, 4), expected)


def test_a_row_s_first_token_is_not_scored_from_the_row_before_it(tiny, tmp_path):
    rows, model = made_up_rows(2), build(tiny["gpt2"], "full")
    expected = by_hand(model, [[row | {"labels": [-100, *row["input_ids"][1:]]} for row in rows]])
    all_scored = [row | {"labels": row["input_ids"]} for row in rows]
    assert_same_step(one_step(model, all_scored, tmp_path, 2), expected)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_it_is_trainer_at_size_one_and_always_in_evaluation(tiny, tmp_path, adapter):
    given = made_up_rows(5), tmp_path, 5
    ours = one_step(build(tiny["gpt2"], adapter), *given, sequence_size=1)
    stock = one_step(model := build(tiny["gpt2"], adapter), *given, kind=Trainer)
    assert ours[0] == stock[0] and torch.equal(ours[1], stock[1])
    ours, stock = (
        trainer_for(model, *given, kind=k).predict(given[0]) for k in (CoReTrainer, Trainer)
    )
    assert ours.metrics["test_loss"] == stock.metrics["test_loss"]
    assert (ours.predictions == stock.predictions).all()


def test_two_processes_take_the_step_of_one_and_keep_a_sampler_s_pairs(tiny, tmp_path):
    program = f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from test_trainer import build, made_up_rows, one_step, pairs_read
for adapter in ("lora", "prompt"):
    step = one_step(build({str(tiny["llama"])!r}, adapter), made_up_rows(8), "out", 4)
    if torch.distributed.get_rank() == 1:
        torch.save(step, adapter)
rows, rank = made_up_rows(16, lengths=(6, 7)), torch.distributed.get_rank()
for done in (0, 3):
    model = build({str(tiny["llama"])!r}, "full")
    checkpoint = f"out/checkpoint-{{done}}" if done else None
    steps, expected = pairs_read(model, rows, "out", 4, checkpoint)
    assert steps == expected[rank::2][done:]
"""
    (tmp_path / "train.py").write_text(program)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "train.py"], cwd=tmp_path, check=True)
    for adapter in ("lora", "prompt"):
        alone = one_step(build(tiny["llama"], adapter), made_up_rows(8), tmp_path, 8)
        assert_same_step(torch.load(tmp_path / adapter), alone)


@pytest.mark.parametrize("adapter", ["lora", "prompt", "p-tuning"])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_its_adapter_is_an_ordinary_one(tiny, tmp_path, adapter):
    trainer = trainer_for(model := build(tiny["gpt2"], adapter), made_up_rows(4), tmp_path, 4)
    trainer.train()
    trainer.save_model(tmp_path)
    assert not [path for path in tmp_path.iterdir() if b"coregate" in path.read_bytes()]
    loaded = peft.PeftModel.from_pretrained(build(tiny["gpt2"], "full"), tmp_path)
    start = collator("left")(made_up_rows(1))
    del start["labels"]
    written, expected = (m.eval().generate(**start, max_new_tokens=5) for m in (loaded, model))
    assert torch.equal(written, expected)


def test_what_it_cannot_do_is_refused_before_any_step(tiny, tmp_path):
    t5 = transformers.T5Config(vocab_size=600, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    prefix = peft.PrefixTuningConfig(**CAUSAL, num_virtual_tokens=2)
    causal, rows = build(tiny["gpt2"], "full"), made_up_rows(2)
    for model, options, message in [
        (transformers.T5ForConditionalGeneration(t5), {}, "encoder-decoder"),
        (transformers.AutoModelForMaskedLM.from_pretrained(tiny["bert"]), {}, "a masked one"),
        (peft.get_peft_model(build(tiny["gpt2"], "full"), prefix), {}, "prefix tuning"),
        (causal.transformer, {}, "no LM head"),
        (causal, {"sequence_size": 0}, "1 or more"),
        (causal, {"sequence_size": 3}, "Raise per_device_train_batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer_for(model, rows, tmp_path, 2, **options)

    before = trainable(causal)
    for change, message in [
        (lambda batch: {"input_ids": batch["input_ids"]}, "no `labels`"),
        (lambda batch: batch | {"position_ids": batch["input_ids"]}, "cannot join.*position_ids"),
    ]:
        trainer = trainer_for(causal, rows, tmp_path, 2)
        trainer.data_collator = lambda some, change=change: change(collator("right")(some))
        with pytest.raises(ValueError, match=message):
            trainer.train()
    assert torch.equal(trainable(causal), before)


def pairs_read(model, rows, folder, batch, resume=None):
    """The pairs of row numbers in each step's batch, over three epochs."""
    sampler = SimilaritySampler(torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), 8)
    more = {"max_steps": -1, "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1}
    trainer = trainer_for(
        model, rows, folder, batch, more=more | {"learning_rate": 0.01}, sampler=sampler
    )
    number_of, steps = {tuple(row["input_ids"]): i for i, row in enumerate(rows)}, []

    def note(_, __, inputs):
        steps.append([number_of[tuple(ids)] for ids in inputs["input_ids"].tolist()])

    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume_from_checkpoint=resume)
    epochs = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        epochs += sampler
    return steps, torch.tensor(epochs).view(-1, batch).tolist()


def test_a_sampler_s_pairs_survive_shuffling_and_a_resume(tiny, tmp_path):
    rows = made_up_rows(16, lengths=(6, 7))
    steps, expected = pairs_read(build(tiny["gpt2"], "full"), rows, tmp_path, 4)
    assert steps == expected
    for done in (4, 6):  # at an epoch's end, and within one
        checkpoint = str(tmp_path / f"checkpoint-{done}")
        steps, _ = pairs_read(build(tiny["gpt2"], "full"), rows, tmp_path, 4, checkpoint)
        assert steps == expected[done:]


@pytest.mark.parametrize(
    ("rows", "batch", "size", "message"),
    [(6, 4, 2, "as many rows"), (8, 3, 2, "even"), (8, 4, 3, "sequence_size of 2")],
)
def test_what_would_part_a_sampler_s_pairs_is_refused(tiny, tmp_path, rows, batch, size, message):
    options = {"sequence_size": size, "sampler": SimilaritySampler(torch.eye(8))}
    with pytest.raises(ValueError, match=message):
        trainer_for(build(tiny["gpt2"], "full"), made_up_rows(rows), tmp_path, batch, **options)


@pytest.mark.parametrize("adapter", ["full", "lora", "prompt"])
@pytest.mark.parametrize("loss_type", [None, "nll"])
def test_under_trl_a_step_is_that_of_rows_joined_by_hand(tiny, tmp_path, adapter, loss_type):
    trl = pytest.importorskip("trl")

    class CoReSFTTrainer(CoReTrainer, trl.SFTTrainer):
        pass

    rows, model = made_up_rows(4), build(tiny["llama"], adapter)
    expected, before = by_hand(model, [rows[:2], rows[2:]]), trainable(model)
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "bf16": False}
    step |= {"train_sampling_strategy": "sequential", "use_cpu": True, "save_strategy": "no"}
    config = trl.SFTConfig(tmp_path, **step, **({"loss_type": loss_type} if loss_type else {}))
    trainer = CoReSFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows))
    assert_same_step((trainer.train().training_loss, before - trainable(model)), expected)
