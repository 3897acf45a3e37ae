"""IGATE and DART in plain transformers, one row at a time, sharing no code with the fast path.

It knows only the layouts in `support.CLOZES`. The model is a stock one with eager attention, which
numbers its own positions and gives logits for every token and the whole vocabulary.
"""

import torch
from torch.nn import functional as F
from transformers import AutoModelForMaskedLM, AutoTokenizer

from reference import Reference


def reference_gate(kind, gate, embeddings):
    """Eq. 3 for one example, (T, D), with each convolution spelled out as a sum over offsets."""
    if kind == "constant":
        return 0.5
    length, pooled = len(embeddings), []
    for convolution in gate.convolutions:
        width = convolution.weight.shape[2]
        padded = F.pad(embeddings, (0, 0, width // 2, width // 2))
        terms = [padded[k : k + length] @ convolution.weight[:, :, k].T for k in range(width)]
        pooled.append((sum(terms) + convolution.bias).max(0).values)
    if kind == "no-dense":
        return (sum(pooled) / 3).sigmoid()
    features = embeddings.max(0).values if kind == "no-cnn" else torch.cat(pooled)
    if kind == "standardized":
        features = (features - features.mean()) / (features.var(correction=0) + 1e-5).sqrt()
    output = gate.dense.weight @ features + gate.dense.bias
    if kind == "per-token":
        output = output.view(-1, embeddings.shape[1])  # a row for each prompt vector
    return output if kind == "no-sigmoid" else output.sigmoid()


class GatedReference(Reference):
    """A causal model with a trained gate on its soft prompt."""

    def __init__(self, classifier):
        super().__init__(classifier)
        self.gate = classifier.gate

    def vectors(self, row):
        star = self._embed(" *")[-1:]
        fields = [self._embed(" " + row[name]) for name in ("premise", "hypothesis")]
        seen = torch.cat([star, fields[0], star, fields[1], star])  # and never the answer
        return self.prompt() * reference_gate(self.settings.gate, self.gate, seen)


class MaskedReference:
    def __init__(self, classifier):
        self.settings, self.prompt, self.gate = (
            classifier.settings,
            classifier.prompt,
            classifier.gate,
        )
        self.tokenizer = AutoTokenizer.from_pretrained(self.settings.model)
        self.model = AutoModelForMaskedLM.from_pretrained(
            self.settings.model, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(self.settings.train_backbone)
        self.words = [self.ids(" " + word)[0] for word in self.settings.label_words.values()]

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def layout(self, row):
        """The row's token ids, with " *" in soft slots, and the prompt's places."""
        t, ids = self.tokenizer, self.ids
        premise, hypothesis, star = row["premise"], ids(" " + row["hypothesis"]), ids(" *")[-1:]
        if self.settings.prompt in ("softprompt", "p-tuning"):
            text = [*ids(" " + premise), *ids(" ."), t.mask_token_id]
            parts = [text, star * 2, hypothesis, star]
        else:
            text = ids(premise) + [t.sep_token_id] * (self.settings.prompt == "dart")
            parts = [text, ids(" ?"), [t.mask_token_id], ids(" ,"), hypothesis]
        flags = [number % 2 == 1 for number, part in enumerate(parts) for _ in part]
        tokens = [t.cls_token_id, *(token for part in parts for token in part), t.sep_token_id]
        return tokens, [place for place, flag in enumerate(flags, 1) if flag]

    def embed(self, tokens, places):
        words = self.model.get_input_embeddings()(torch.tensor(tokens))
        vectors = words[places] if self.settings.prompt == "none" else self.prompt()[: len(places)]
        if self.settings.gate != "none":
            vectors = vectors * reference_gate(self.settings.gate, self.gate, words)
        embeddings = words.clone()
        embeddings[places] = vectors
        return embeddings

    def label_logits(self, row):
        tokens, places = self.layout(row)
        features = []
        output = self.model.get_output_embeddings()
        with output.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0][0])):
            logits = self.model(inputs_embeds=self.embed(tokens, places)[None]).logits[0]
        mask = tokens.index(self.tokenizer.mask_token_id)
        if self.settings.prompt == "dart":
            return self.prompt()[len(places) :] @ features[0][mask] + output.bias[self.words]
        return logits[mask, self.words]

    def loss(self, rows):
        logits = torch.stack([self.label_logits(row) for row in rows])
        return F.cross_entropy(logits, torch.tensor([row["label"] for row in rows]))

    def fluency(self, rows, guesses, hidden_places):
        """DART's fluency loss, given each row's random class and the places that were hidden."""
        probabilities, targets = [], []
        for row, guess, hidden in zip(rows, guesses, hidden_places, strict=True):
            tokens, places = self.layout(row)
            mask = self.tokenizer.mask_token_id
            embeddings = self.embed(
                [mask if i in hidden else t for i, t in enumerate(tokens)], places
            )
            embeddings[tokens.index(mask)] = self.prompt()[len(places) + guess]
            found = self.model(inputs_embeds=embeddings[None]).logits[0].softmax(-1)
            probabilities += [found[place, tokens[place]] for place in hidden]
            targets += [float(guess == row["label"])] * len(hidden)
        return F.binary_cross_entropy(torch.stack(probabilities), torch.tensor(targets))
