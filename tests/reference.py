"""The methods in plain transformers, one sequence at a time, sharing no code with the fast path.

It knows only the layouts in `support.TEMPLATES`. A prefix goes through the key/value cache, the way
PEFT hands one over, before each example.
"""

import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


class Reference:
    def __init__(self, classifier):
        self.settings, self.prompt = classifier.settings, classifier.prompt
        self.tokenizer = AutoTokenizer.from_pretrained(self.settings.model)
        self.model = AutoModelForCausalLM.from_pretrained(
            self.settings.model, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
        renamed = "cache" in inspect.signature(self.model.forward).parameters  # by transformers
        self.cache_argument = "cache" if renamed else "past_key_values"

    def loss(self, rows):
        size = self.settings.sequence_size
        groups = [rows[i : i + size] for i in range(0, len(rows), size)]
        return -sum(sum(self.answer_scores(group)) for group in groups) / len(rows)

    @torch.no_grad()
    def probabilities(self, rows, demonstrations=()):
        labels = self.settings.label_words
        scores = [
            [self.answer_scores([*demonstrations, row | {"label": y}])[-1] for y in labels]
            for row in rows
        ]
        return torch.tensor(scores).softmax(1)

    def vectors(self, row):
        return self.prompt().clone()  # a copy of its own, so that its gradient is its own

    def gradients(self, rows):
        """Every Gij of one sequence, one by one, as a gradient of the prompt's parameters."""
        copies = [self.vectors(row) for row in rows]
        parameters, found = list(self.prompt.parameters()), {}
        for j, score in enumerate(self.answer_scores(rows, copies)):
            for i in range(j + 1):
                (at_copy,) = torch.autograd.grad(-score, copies[i], retain_graph=True)
                parts = torch.autograd.grad(copies[i], parameters, at_copy, retain_graph=True)
                found[i, j] = torch.cat([part.flatten() for part in parts])
        return found

    def answer_scores(self, rows, copies=None):
        """The log-probability of each row's label word, with the rows in one sequence."""
        cache, scores = DynamicCache(), []
        for row, vectors in zip(rows, copies or map(self.vectors, rows), strict=True):
            answer = self._ids(" " + self.settings.label_words[row["label"]])
            hypothesis = self._embed(" " + row["hypothesis"])
            if self.settings.prompt in ("softprompt", "p-tuning"):
                premise = self._embed(" " + row["premise"])
                parts = [vectors[:1], premise, vectors[1:2], hypothesis, vectors[2:]]
            else:
                parts = [self._embed(row["premise"]), hypothesis]
            if self.settings.prompt == "prefix":
                for layer in range(vectors.shape[1]):
                    key, value = (vectors[:, layer, i].transpose(0, 1)[None] for i in (0, 1))
                    if self.settings.rotate_prefix:
                        key = self._rotated(key, cache.get_seq_length(layer))
                    cache.update(key, value, layer)
            inputs = torch.cat([*parts, self.model.get_input_embeddings()(answer)])[None]
            mask = torch.ones(1, cache.get_seq_length() + inputs.shape[1], dtype=torch.long)
            given = {"attention_mask": mask, self.cache_argument: cache}
            logits = self.model(inputs_embeds=inputs, **given).logits[0]
            before_answer = logits[-len(answer) - 1 : -1].log_softmax(-1)
            scores.append(before_answer.gather(1, answer[:, None]).sum())
        return scores

    def _rotated(self, key, first):
        """Su et al. (2021): each pair of channels is a complex number, turned by its position."""
        config = self.model.config
        if config.model_type == "gptj":  # neighbouring channels, and only the first of them
            width, base = config.rotary_dim, 10_000
            real, imaginary = torch.arange(width).view(-1, 2).T
        else:
            width, base = key.shape[-1], config.rope_parameters["rope_theta"]
            real, imaginary = torch.arange(width).view(2, -1)
        angles = (first + torch.arange(key.shape[2]))[:, None] / base ** (
            torch.arange(0, width, 2) / width
        )
        turned = torch.complex(key[..., real], key[..., imaginary]) * torch.exp(1j * angles)
        key = key.clone()
        key[..., real], key[..., imaginary] = turned.real, turned.imag
        return key

    def _ids(self, text):
        return torch.tensor(self.tokenizer.encode(text, add_special_tokens=False))

    def _embed(self, text):
        return self.model.get_input_embeddings()(self._ids(text))
