"""A piece of a template as the tokens that it has within the whole text.

A SentencePiece tokenizer takes every string for the start of a text, and puts a space before it.
So a piece that follows other text is tokenized behind a sign that joins with nothing, whose tokens
are then dropped.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

_SIGN = "§"


class PieceTokenizer:
    """Tokenizes the pieces of a template. With `joined` off, each is a text of its own."""

    def __init__(self, tokenizer: Any, joined: bool = True) -> None:
        self.tokenizer = tokenizer
        special = tokenizer.sep_token or tokenizer.eos_token or ""
        after_special = tokenizer.encode(f"{special}a", add_special_tokens=False)[1:]
        self._sign, alone, behind_sign = self.alone([_SIGN, "a", f"{_SIGN}a"])
        self.needs_joining = behind_sign != self._sign + alone
        self._joins = joined and self.needs_joining
        self._anew_after_special = after_special == alone

    def alone(self, strings: list[str]) -> list[list[int]]:
        """Each string's tokens at the start of a text."""
        if not strings:
            return []
        # split_special_tokens keeps a literal "<|endoftext|>" in someone's text as plain text.
        return self.tokenizer(
            strings,
            add_special_tokens=False,
            split_special_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]

    def after(self, before: str | None, strings: list[str]) -> list[list[int]]:
        """Their tokens after "text", after a "special" token, or at the start (None)."""
        anew = before is None or (before == "special" and self._anew_after_special)
        if anew or not self._joins:
            return self.alone(strings)
        skip = len(self._sign)
        return [
            tokens[skip:] if tokens[:skip] == self._sign else self.alone([text])[0]
            for text, tokens in zip(strings, self.alone([_SIGN + s for s in strings]), strict=True)
        ]

    def word(self, word: str) -> list[int]:
        """The tokens of a label word, which follows a space."""
        return self.after("text", [f" {word}"])[0]

    def is_one_token(self, word: str) -> bool:
        """Whether a mask could hold this label word."""
        tokens = self.word(word)
        return len(tokens) == 1 and tokens[0] != self.tokenizer.unk_token_id


def label_tokens(settings: Any, pieces: PieceTokenizer, masked: bool) -> list[list[int]]:
    """Each label word's tokens. Words that cannot be scored whole, or told apart, are refused."""
    tokenizer, words = pieces.tokenizer, list(settings.label_words.values())
    answers = [pieces.word(word) for word in words]
    added = tokenizer.get_added_vocab() if masked else {}
    for word, tokens in zip(words, answers, strict=True):
        if len(tokens) > 1 and word in added and word not in tokenizer.all_special_tokens:
            tokens[:] = [added[word]]  # without the token that its space has become
        if not tokens or tokenizer.unk_token_id in tokens:
            raise ValueError(
                f"The label word {word!r} is not in the vocabulary of {settings.model!r}; "
                "choose another."
            )
        if masked and len(tokens) > 1:
            raise ValueError(
                f"The label word {word!r} is {len(tokens)} tokens to {settings.model!r} "
                f"({[tokenizer.decode([token]) for token in tokens]}), and a mask holds one. "
                "Choose a commoner word, or a causal model."
            )
    if settings.phrase_scoring == "corrected":
        # "billing" says that it has ended, or "billing error" could never score higher.
        (full_stop,) = pieces.after("text", ["."])
        answers = [
            tokens + full_stop if any(_begins(other, tokens) for other in answers) else tokens
            for tokens in answers
        ]
    for (word, tokens), (other_word, other) in combinations(zip(words, answers, strict=True), 2):
        nested = _begins(tokens, other) or _begins(other, tokens)
        if tokens == other or (nested and settings.phrase_scoring == "corrected"):
            raise ValueError(
                f"The label words {word!r} and {other_word!r} are the same to the model; "
                "give each label a word of its own."
            )
    return answers


def _begins(tokens: list[int], start: list[int]) -> bool:
    return len(tokens) > len(start) and tokens[: len(start)] == start


def suited_to(tokenizer: Any, template: str, label_words: Mapping[Any, str]) -> dict[str, Any]:
    """The settings that a causal model's tokenizer calls for, where they make a difference."""
    pieces, start = PieceTokenizer(tokenizer), start_token(tokenizer)
    has_phrases = any(len(pieces.word(word)) > 1 for word in label_words.values())
    return {
        "start_token": start is not None and f"{{token:{start}}}" not in template,
        "phrase_scoring": "corrected" if has_phrases else "sum",
    }


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """What `{token:...}` can name: the special tokens, and any others that were added."""
    named = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
    return tokenizer.get_added_vocab() | dict(named)


def start_token(tokenizer: Any) -> str | None:
    """The token that the tokenizer puts before every text, if there is one."""
    whole, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return tokenizer.convert_ids_to_tokens(whole[0]) if whole[:1] != bare[:1] else None
