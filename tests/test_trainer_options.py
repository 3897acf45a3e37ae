"""`CoReTrainer` differs from `Trainer` only in that examples read each other.

Each option, collator and PEFT method is held to that, or refused by name.
"""

import dataclasses
import inspect

import peft
import pytest
import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import families
from coregate import CoReTrainer
from coregate import trainer as core
from test_trainer import (
    CAUSAL,
    assert_same_step,
    build,
    by_hand,
    collator,
    made_up_rows,
    one_step,
    trainable,
    trainer_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")


def step_with(collate, model, rows, folder, **options):
    args, before = trainer_for(model, rows, folder, len(rows), **options).args, trainable(model)
    trainer = CoReTrainer(model, args, collate, rows)
    return trainer.train().training_loss, before - trainable(model)


def pairs(rows):
    return [rows[start : start + 2] for start in range(0, len(rows), 2)]


def joined_for_trainer(rows):
    """Each pair as one row, on which `Trainer` must take the step that CoRe takes on the pair."""
    return [{name: a[name] + b[name] for name in a} for a, b in pairs(rows)]


def without_attention(model):
    """With this, rows cannot read each other, and CoRe's step must be exactly `Trainer`'s."""
    for name, weight in model.named_parameters():
        if "o_proj" in name:
            weight.requires_grad_(False).zero_()
    return model


# What each option of TrainingArguments is to the joining of rows.
HELD = {
    "gradient_accumulation_steps": 2,
    "average_tokens_across_devices": False,
    "max_grad_norm": 0.1,
    "label_smoothing_factor": 0.1,
    "bf16": True,
    "gradient_checkpointing": True,
    "activation_checkpointing": True,
    "use_cache": True,
    "neftune_noise_alpha": 5,
    "auto_find_batch_size": True,
    "include_num_input_tokens_seen": "non_padding",
    "remove_unused_columns": False,
    "dataloader_drop_last": True,
    "label_names": ["labels"],
    "accelerator_config": {"dispatch_batches": True},
}
TESTED_BELOW = {"resume_from_checkpoint", "load_best_model_at_end", "train_sampling_strategy"}
# These act before a batch is made or after its loss is, or only choose how it is rounded.
UNTOUCHED = (
    *("per_device_", "num_train_epochs", "max_steps", "learning_rate", "lr_scheduler", "warmup_"),
    *("optim", "weight_decay", "adam_", "fp16", "bf16_full_eval", "tf32", "torch_empty_cache"),
    *("log", "disable_tqdm", "report_to", "run_name", "project", "trackio_", "debug", "do_"),
    *("eval_", "prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "output_dir"),
    *("save_", "enable_jit_checkpoint", "push_to_hub", "hub_", "metric_for_best", "greater_is"),
    *("ignore_data_skip", "restore_callback", "full_determinism", "seed", "data_seed", "use_cpu"),
    *("dataloader_", "length_column_name", "ddp_", "skip_memory_metrics", "local_rank"),
)
FIELDS = [field.name for field in dataclasses.fields(TrainingArguments)]


def test_every_option_of_training_arguments_is_accounted_for():
    known = (*HELD, *TESTED_BELOW, *UNTOUCHED, *core.REFUSED_OPTIONS, "liger_kernel_config")
    assert [name for name in FIELDS if not name.startswith(known)] == []


@pytest.mark.parametrize("adapter", ["full", "lora", "prompt"])
@pytest.mark.parametrize("option", [name for name in HELD if name in FIELDS])
def test_where_rows_cannot_read_each_other_an_option_gives_trainer_s_step(
    tiny, tmp_path, adapter, option
):
    def trained(kind):
        model = without_attention(build(tiny["llama"], adapter))
        if adapter == "lora":  # its default layers would have no gradient here
            config = peft.LoraConfig(**CAUSAL, target_modules=["up_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model.unload(), config)
        before, more = trainable(model), {option: HELD[option]}
        trainer = trainer_for(model, made_up_rows(8), tmp_path, 4, kind=kind, more=more)
        loss = trainer.train().training_loss
        return loss, before - trainable(model), trainer.state.num_input_tokens_seen

    if (option, adapter) == ("label_smoothing_factor", "prompt"):
        with pytest.raises(ValueError, match="label_smoothing_factor with a soft prompt"):
            trained(CoReTrainer)
        return
    ours, stock = trained(CoReTrainer), trained(Trainer)
    tolerance = 3e-2 if option == "bf16" else 1e-5
    assert ours[0] == pytest.approx(stock[0], abs=tolerance) and ours[2] == stock[2]
    assert (ours[1] - stock[1]).norm() <= tolerance * stock[1].norm() + 1e-6
    assert stock[1].any() or adapter == "prompt"  # which no row can read here


@pytest.mark.parametrize("option", ["gradient_checkpointing", "label_smoothing_factor"])
def test_with_an_option_the_rows_still_read_each_other(tiny, tmp_path, option):
    rows, options = made_up_rows(4), {"more": {option: HELD[option]}}
    joined = joined_for_trainer(rows)
    expected = one_step(build(tiny["llama"], "lora"), joined, tmp_path, 2, kind=Trainer, **options)
    assert_same_step(one_step(build(tiny["llama"], "lora"), rows, tmp_path, 4, **options), expected)


def test_the_tokens_seen_leave_out_a_soft_prompt(tiny, tmp_path):
    rows, more = made_up_rows(2), {"include_num_input_tokens_seen": "non_padding"}
    trainer = trainer_for(build(tiny["llama"], "prompt"), rows, tmp_path, 2, more=more)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("option", core.REFUSED_OPTIONS)
def test_an_option_that_moves_the_decoder_is_refused_by_name(tiny, tmp_path, option):
    trainer = trainer_for(build(tiny["gpt2"], "full"), made_up_rows(2), tmp_path, 2)
    setattr(trainer.args, option, True)  # most cannot even be constructed on a CPU
    with pytest.raises(ValueError, match=option):
        core._check_joinable(trainer)


def test_a_loss_of_one_s_own_gets_logits_in_the_rows_layout(tiny, tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        assert outputs.logits.shape[:2] == labels.shape == (4, labels.shape[1])
        logits, targets = outputs.logits[:, :-1].mT, labels[:, 1:]
        summed = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return summed / num_items_in_batch

    rows, model = made_up_rows(4), build(tiny["gpt2"], "lora")
    expected = by_hand(model, pairs(rows))
    assert_same_step(one_step(model, rows, tmp_path, 4, "left", compute_loss_func=loss), expected)


def test_an_end_token_that_is_also_the_padding_is_still_scored(tiny, tmp_path):
    def collate(rows):
        batch = collator("right")(rows)
        return batch | {"attention_mask": (batch["input_ids"] != 0).long()}

    rows = [{name: [*values, 0] for name, values in row.items()} for row in made_up_rows(4)]
    model = build(tiny["llama"], "full")
    expected = by_hand(model, pairs(rows))
    assert_same_step(step_with(collate, model, rows, tmp_path), expected)


def test_without_a_mask_only_rows_that_cannot_be_padded_are_joined(tiny, tmp_path):
    def collate(rows):
        return {name: collator("right")(rows)[name] for name in ("input_ids", "labels")}

    rows, model = made_up_rows(4, lengths=(6, 7)), build(tiny["llama"], "full")
    expected = by_hand(model, pairs(rows))
    assert_same_step(step_with(collate, model, rows, tmp_path), expected)
    with pytest.raises(ValueError, match="without an `attention_mask` they may be padding"):
        step_with(collate, model, made_up_rows(4), tmp_path)


COLLATORS = {
    "DataCollatorForSeq2Seq": None,
    "DataCollatorForLanguageModeling": None,
    "DataCollatorForTokenClassification": None,
    "DataCollatorWithPadding": None,
    "DefaultDataCollator": None,
    "DataCollatorWithFlattening": "DataCollatorWithFlattening",
    "DataCollatorForPermutationLanguageModeling": "cannot join.*perm_mask",
    "DataCollatorForMultipleChoice": "one entry for each token",
}


def test_every_collator_of_transformers_is_accounted_for():
    module = transformers.data.data_collator
    classes = {
        name for name, x in vars(module).items() if inspect.isclass(x) and "Collator" in name
    }
    assert classes - {"DataCollatorMixin", "DataCollatorForSOP"} <= {
        *COLLATORS,
        "DataCollatorForWholeWordMask",  # like the one for SOP, it is for masked models
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("name", "refusal"), COLLATORS.items())
def test_a_collator_s_rows_are_joined_or_refused(tiny, tmp_path, name, refusal, side):
    special = {"pad_token": "<|endoftext|>", "mask_token": "<|endoftext|>"}
    tokenizer = AutoTokenizer.from_pretrained(tiny["gpt2"], padding_side=side, **special)
    pads_labels = name.endswith(("Seq2Seq", "TokenClassification", "ForLanguageModeling"))
    rows = given = made_up_rows(4, lengths=(4, 12) if pads_labels else (6, 7))
    arguments = {"tokenizer": tokenizer}
    if "LanguageModeling" in name:
        arguments |= {} if refusal else {"mlm": False}
        given = [{"input_ids": row["input_ids"]} for row in rows]
        rows = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in given]
    elif "MultipleChoice" in name:
        given = [{"input_ids": [row["input_ids"]] * 2, "labels": 0} for row in rows]
    elif name in ("DefaultDataCollator", "DataCollatorWithFlattening"):
        arguments = {"return_position_ids": False} if refusal else {}
    collate, model = getattr(transformers, name)(**arguments), build(tiny["gpt2"], "full")
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            step_with(collate, model, given, tmp_path)
    else:
        expected = by_hand(model, pairs(rows))
        assert_same_step(step_with(collate, model, given, tmp_path), expected)


LAYERS = {"target_modules": ["q_proj", "v_proj"]}
METHODS = {
    "ADALORA": LAYERS | {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "ADAMSS": LAYERS | {"r": 4, "num_subspaces": 2},
    "BOFT": LAYERS | {"boft_block_size": 4},
    "C3A": LAYERS | {"block_size": 8},
    "FOURIERFT": LAYERS | {"n_frequency": 16},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LN_TUNING": {},
    "MISS": LAYERS | {"r": 4},
    "OFT": LAYERS | {"oft_block_size": 4},
    "PSOFT": LAYERS | {"r": 4},
    "RANDLORA": LAYERS | {"r": 4},
    "ROAD": LAYERS | {"group_size": 4},
    "SHIRA": LAYERS | {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": list(range(600)), "target_modules": ["embed_tokens"]},
    "VBLORA": LAYERS | {"vector_length": 8},
    "WAVEFT": LAYERS | {"n_frequency": 16},
}
SOFT_PROMPTS = ("PROMPT_TUNING", "P_TUNING")  # test_trainer.py has them


@pytest.mark.parametrize(
    "method",
    [x.value for x in peft.PeftType if x.value not in (*core.REFUSED_METHODS, *SOFT_PROMPTS)],
)
@pytest.mark.filterwarnings("ignore")
def test_a_peft_method_takes_trainer_s_step_on_the_joined_rows(tiny, tmp_path, method):
    def adapted():
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**CAUSAL, **METHODS.get(method, LAYERS))
        model = peft.get_peft_model(build(tiny["llama"], "full"), config)
        torch.manual_seed(0)
        for weight in model.parameters():  # a start at zero would hide most of the gradient
            weight.data += weight.requires_grad * 0.05 * torch.randn_like(weight)
        return model

    rows = made_up_rows(4, lengths=(6, 7))  # of one length, so that any noise is drawn alike
    expected = one_step(adapted(), joined_for_trainer(rows), tmp_path, 2, kind=Trainer)
    assert_same_step(one_step(adapted(), rows, tmp_path, 4), expected)


@pytest.mark.parametrize("method", [*core.REFUSED_METHODS, "LORA"])
def test_a_peft_method_that_works_on_whole_rows_is_refused_by_name(tiny, tmp_path, method):
    model = build(tiny["llama"], "lora")
    if method == "LORA":
        model.active_peft_config.alora_invocation_tokens = [5]
    elif method in list(peft.PeftType):
        model.active_peft_config.peft_type = peft.PeftType(method)
    else:
        pytest.skip("this version of PEFT lacks the method")
    with pytest.raises(ValueError, match="alora_invocation" if method == "LORA" else method):
        trainer_for(model, made_up_rows(2), tmp_path, 2)


@pytest.mark.parametrize("family", [*families.PACKED_CAUSAL, *families.PLAIN_CAUSAL])
def test_every_family_s_rows_are_joined(tiny, tmp_path, family):
    rows, folder = made_up_rows(6), families.build(family, tmp_path / "model", tiny["gpt2"])
    model = build(folder, "full").eval()
    model.train = lambda mode=True: setattr(model, "training", mode)  # with no dropout of any kind
    expected = by_hand(model, pairs(rows))
    assert_same_step(one_step(model, rows, tmp_path, 6, "left"), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": 16}),
        ("roberta", {"hidden_size": 24, "is_decoder": True, "max_position_embeddings": 18}),
    ],
)
def test_a_model_s_limit_is_found_under_any_name(tmp_path, family, options):
    small = {"vocab_size": 600, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, **small | options)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    rows = made_up_rows(2, lengths=(9, 10)) + made_up_rows(2, lengths=(8, 9))
    model = build(tmp_path / "model", "full")
    expected = by_hand(model, [rows[:1], rows[1:2], rows[2:]])
    trainer, before = trainer_for(model, rows, tmp_path, 4), trainable(model)
    assert_same_step((trainer.train().training_loss, before - trainable(model)), expected)
    assert trainer.state.log_history[0]["joined_rows"] == 0.5


def test_little_is_padded_and_only_scored_tokens_get_logits(tiny, tmp_path):
    rows = made_up_rows(2, lengths=(128, 129)) + made_up_rows(6, lengths=(130, 131))
    for adapter, tokens in (("lora", 2 * 128 + 6 * 130), ("prompt", 8 * 133)):
        model, read, scored = build(tiny["llama"], adapter), [], []
        backbone = model.get_base_model()
        backbone.model.norm.register_forward_hook(lambda *x, read=read: read.append(x[2].shape))
        backbone.lm_head.register_forward_hook(lambda *x, scored=scored: scored.append(x[2].shape))
        extra = made_up_rows(2) if adapter == "prompt" else []  # with a prompt, no others fit
        one_step(model, rows + extra, tmp_path, 10)
        assert sum(shape[0] * shape[1] for shape in read) <= 1.03 * tokens
        labels = sum(x >= 0 for row in rows + extra for x in row["labels"])
        assert scored == [(1, labels + 1, 600)]


def test_a_run_that_can_teach_no_core_is_refused(tiny, tmp_path):
    unscored = [row | {"labels": [-100] * len(row["labels"])} for row in made_up_rows(4)]
    for rows, size, message in [
        (made_up_rows(4, lengths=(140, 150)), 2, "Nothing was joined"),
        (unscored, 2, "every label is -100"),
        (unscored, 1, "every label is -100"),
    ]:
        with pytest.raises(ValueError, match=message):
            one_step(build(tiny["llama"], "lora"), rows, tmp_path, 2, sequence_size=size)


def test_a_batch_that_shrinks_to_one_row_is_refused(tiny, tmp_path):
    def out_of_memory(*_):
        raise RuntimeError("CUDA out of memory.")

    model, more = build(tiny["llama"], "full"), {"auto_find_batch_size": True}
    model.lm_head.register_forward_hook(out_of_memory)
    with pytest.raises(ValueError, match="nothing would be joined"):
        one_step(model, made_up_rows(4), tmp_path, 3, more=more)


@pytest.mark.parametrize("adapter", ["lora", "prompt", "p-tuning"])
def test_a_reloaded_adapter_with_nothing_to_train_is_refused(tiny, tmp_path, adapter):
    build(tiny["llama"], adapter).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(build(tiny["llama"], "full"), tmp_path)
    with pytest.raises(ValueError, match="is_trainable=True"):
        trainer_for(model, made_up_rows(2), tmp_path, 2).train()


@pytest.mark.parametrize("adapter", ["lora", "prompt", "p-tuning"])
def test_a_resumed_run_is_the_unbroken_one_and_the_best_checkpoint_is_loaded(
    tiny, tmp_path, adapter
):
    class SecondIsBest(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_rank"] = -abs(state.global_step - 2)

    def trainer(**more):
        more |= {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01, "save_steps": 1}
        more |= {"save_strategy": "steps", "train_sampling_strategy": "random"}
        rows, model = made_up_rows(12), build(tiny["llama"], adapter)
        options = {"more": more, "eval_dataset": rows, "callbacks": [SecondIsBest()]}
        return trainer_for(model, rows, tmp_path, 4, **options)

    (unbroken := trainer()).train()
    (resumed := trainer()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(trainable(resumed.model), trainable(unbroken.model))

    best = trainer(eval_strategy="steps", load_best_model_at_end=True, metric_for_best_model="rank")
    best.train()
    losses = [entry["eval_loss"] for entry in best.state.log_history if "eval_loss" in entry]
    assert best.evaluate()["eval_loss"] == losses[1] != losses[3]


def test_a_subclass_that_calls_the_model_itself_still_gets_joined_rows(tiny, tmp_path):
    class WithOwnLoss(CoReTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    rows, model = made_up_rows(4), build(tiny["llama"], "lora")
    expected = by_hand(model, pairs(rows))
    assert_same_step(one_step(model, rows, tmp_path, 4, kind=WithOwnLoss), expected)


@pytest.mark.parametrize("family", ["llama4_text", "rwkv", "bart"])
def test_a_model_of_an_unusual_build_is_joined_or_refused(tmp_path, family):
    sizes = {"vocab_size": 600, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 8}
    sizes |= {"intermediate_size_mlp": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 2, "head_dim": 8, "decoder_layers": 1}
    if family != "bart":
        del sizes["decoder_layers"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    rows = made_up_rows(4)
    if family == "bart":  # whose loss does not shift the labels
        with pytest.raises(ValueError, match="the decoder of an encoder-decoder"):
            one_step(model, rows, tmp_path, 4)
    else:
        expected = by_hand(model, pairs(rows))
        assert_same_step(one_step(model, rows, tmp_path, 4), expected)


def test_compute_loss_joins_the_rows_in_a_loop_of_one_s_own(tiny, tmp_path):
    rows, model = made_up_rows(4), build(tiny["llama"], "lora")
    loss = trainer_for(model, rows, tmp_path, 4).compute_loss(model, collator("right")(rows))
    assert loss.item() == pytest.approx(by_hand(model, pairs(rows))[0], abs=1e-5)
