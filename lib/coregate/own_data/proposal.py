"""A first template and first label words for someone's columns and labels."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_lowercase, ascii_uppercase

from coregate.data.template import placeholder_for
from coregate.data.tokens import PieceTokenizer, start_token
from coregate.models.backbone import inspect_model
from coregate.models.families import is_masked
from coregate.models.prompts import traits
from coregate.spelling import fold

_NO_YES = [("0", "1"), ("-1", "1"), ("false", "true"), ("n", "y")]


def propose_template(columns: Sequence[str], model: str, prompt: str = "p-tuning") -> str:
    """CoRe's layout for a causal model, and IGATE's for a masked one. A prompt that fills no soft
    slots gets a few plain words in their place."""
    if braced := [column for column in columns if re.search("[{}]", column)]:
        raise ValueError(f"A template cannot name the column {braced[0]!r}; remove its braces.")
    first, *others = (f" {placeholder_for(column)}" for column in columns)
    has_slots = traits(prompt).fills == "slots"
    config, tokenizer = inspect_model(model)
    if not is_masked(config):
        start = f"{{token:{token}}}" if (token := start_token(tokenizer)) else ""
        if not has_slots:
            return start + "\n".join([first, *others, "Answer:{answer}"])
        return start + "".join(f"{{soft}}{field}" for field in (first, *others)) + "{soft}{answer}"
    slots = "{soft}" * 3 * has_slots
    if others:
        return first + " ?{answer}" + (slots or " ,") + "{sep}".join(others)
    return first + (slots or " It was") + "{answer} ."


def propose_label_words(labels: Sequence[str], model: str) -> dict[str, str]:
    """For each label, a word of one token: from its own name where it can, or else a letter.

    One token each lets any model score them, and gives no label a head start.
    """
    _, tokenizer = inspect_model(model)
    pieces = PieceTokenizer(tokenizer)
    words: dict[str, str] = {}
    taken = {tokenizer.unk_token_id}

    def give(label: str, candidates: Iterator[str]) -> None:
        for word in candidates:
            (tokens,) = pieces.after("text", [f" {word}"])
            if len(tokens) == 1 and tokens[0] not in taken:
                words[label] = word
                taken.add(tokens[0])
                return

    if tuple(sorted(map(fold, labels))) in _NO_YES:
        for label, word in zip(sorted(labels, key=fold), ("no", "yes"), strict=True):
            give(label, iter([word, word.capitalize()]))
        if len(words) == 2:
            return {label: words[label] for label in labels}
        words, taken = {}, {tokenizer.unk_token_id}
    for label in sorted(labels, key=len):  # "entailment" chooses before "not_entailment"
        name = re.findall(r"[^\W_]+", label)
        give(label, (spelling for word in name for spelling in (word.lower(), word)))
    spare = iter([*ascii_uppercase, *map(str, range(200)), *ascii_lowercase])
    for label in labels:
        if label not in words:
            give(label, spare)
    if len(words) < len(labels):
        raise ValueError(f"{model!r} has too few words of one token to propose; give label_words.")
    return {label: words[label] for label in labels}
