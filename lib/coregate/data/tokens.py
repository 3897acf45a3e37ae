"""A piece of a template as the tokens that it has within the whole text.

A SentencePiece tokenizer takes every string for the start of a text, and puts a space before it.
So a piece that follows other text is tokenized behind a sign that joins with nothing, whose tokens
are then dropped.
"""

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


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """What `{token:...}` can name: the special tokens, and any others that were added."""
    named = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
    return tokenizer.get_added_vocab() | dict(named)


def start_token(tokenizer: Any) -> str | None:
    """The token that the tokenizer puts before every text, if there is one."""
    whole, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return tokenizer.convert_ids_to_tokens(whole[0]) if whole[:1] != bare[:1] else None
