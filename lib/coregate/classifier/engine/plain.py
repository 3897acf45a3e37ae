"""The plain path: any model's stock forward pass and head, on length-sorted, padded batches.

A stock model knows no branches, so each label phrase becomes a row of its own, with a copy of what
stands before it. Only the tokens that are read pass through the output layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from coregate.classifier.engine import views
from coregate.classifier.engine.attention import KeyValueCache, take
from coregate.classifier.engine.packing import Batch
from coregate.models.prompts import is_masked
from coregate.models.sequence import TokenSequence

# The tokens of padding that cost about as much as one more call of the model.
_CPU_PADDING, _GPU_PADDING = 64, 2048
_LARGEST_CALL = 16384  # tokens


@dataclass(frozen=True)
class Logits:
    """The plain path's `Output`, for which the model's own head has already run."""

    values: Tensor  # (R, V)

    def logits(self, rows: slice = slice(None)) -> Tensor:
        return self.values[rows]

    def logits_of(self, tokens: list[int], vectors: Tensor | None = None) -> Tensor:
        assert vectors is None  # DART is refused on this path
        return self.values[:, tokens]


def logits(
    backbone: Any, embeddings: Tensor, batch: Batch, kv_cache: KeyValueCache | None = None
) -> Logits:
    """The stock model's logits at `batch.read`, in fp32.

    Demonstrations are kept as embeddings, and read again before every row.
    """
    before = embeddings[:0]
    if kv_cache is not None:
        if kv_cache.embeddings is None:
            kv_cache.embeddings = embeddings
        else:
            before = kv_cache.embeddings
    unread = {token: number for number, token in enumerate(batch.read.tolist())}
    by_call, numbers = [], []
    for rows in _calls(list(_rows(batch.sequences)), backbone):
        read = [
            (row, len(before) + column, unread.pop(token))
            for row, tokens in enumerate(rows)
            for column, token in enumerate(tokens)
            if token in unread
        ]
        if read:
            indices = (torch.tensor(tokens, device=embeddings.device) for tokens in rows)
            inputs = [torch.cat([before, take(embeddings, tokens)]) for tokens in indices]
            row, column, number = torch.tensor(read, device=embeddings.device).T
            by_call.append(_stock_pass(backbone, inputs, row, column))
            numbers.append(number)
    return Logits(torch.cat(by_call).index_select(0, torch.cat(numbers).argsort()))


@torch.no_grad()
def check(backbone: Any, name: str) -> None:
    """Refuse a model that this path would score wrongly, and find out whether it bears padding."""
    ids, short = torch.arange(10, 22), 7
    column = torch.arange(short)
    try:
        expected = backbone(input_ids=ids[None, :short]).logits[0]
        words = backbone.get_input_embeddings()(ids)
        alone = _stock_pass(backbone, [words[:short]], 0 * column, column)
        padded, continued = (
            _stock_pass(backbone, [words[:short], words], 0 * column + row, column)
            for row in (0, 1)
        )
    except Exception as error:  # each architecture fails in its own way
        raise ValueError(
            f"{name!r} cannot be given embeddings in place of token ids, which a prompt needs "
            f"({type(error).__name__}: {error}). Use another model."
        ) from error

    def agrees(logits: Tensor) -> bool:
        return bool((logits - expected).norm() <= 1e-3 * (expected - expected.mean()).norm())

    if not agrees(alone):
        raise ValueError(
            f"{name!r} scores a text's embeddings differently from its token ids, so it cannot "
            "take a prompt. Use another model."
        )
    if not is_masked(backbone.config) and not agrees(continued):
        raise ValueError(
            f"{name!r} is neither masked nor causal: its tokens see those after them, and so would "
            "see their answers. Use another model."
        )
    backbone.ignores_padding = agrees(padded)  # FNet and ConvBERT mix it into the text


def _rows(sequences: Sequence[TokenSequence]) -> Iterator[list[int]]:
    """Each branch after the tokens that it sees, as indices among the batch's tokens."""
    start = 0
    for sequence in sequences:
        trunk: list[int] = []
        rows: dict[int, list[int]] = defaultdict(trunk.copy)
        for token, branch in enumerate(sequence.branches, start):
            (rows[branch] if branch else trunk).append(token)
        yield from rows.values()
        if not sequence.branches[-1]:  # else the last branch's row holds all of the trunk
            yield trunk
        start += len(sequence)


def _calls(rows: list[list[int]], backbone: Any) -> Iterator[list[list[int]]]:
    """Rows of like length together, the longest first."""
    allowed = _CPU_PADDING if backbone.device.type == "cpu" else _GPU_PADDING
    allowed *= backbone.ignores_padding
    group: list[list[int]] = []
    padding = 0
    for row in sorted(rows, key=len, reverse=True):
        if group:
            padding += len(group[0]) - len(row)
            if padding > allowed or len(group) * len(group[0]) >= _LARGEST_CALL:
                yield group
                group, padding = [], 0
        group.append(row)
    yield group


def _stock_pass(backbone: Any, rows: list[Tensor], row: Tensor, column: Tensor) -> Tensor:
    """The logits at these rows and columns of one right-padded batch."""
    inputs = pad_sequence(rows, batch_first=True)
    mask = pad_sequence([x.new_ones(len(x), dtype=torch.long) for x in rows], batch_first=True)
    narrowed = False

    def only_where_read(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        nonlocal narrowed
        narrowed = hidden.shape[:-1] == mask.shape
        if narrowed:
            hidden = hidden[row, column][None]
        with torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float())

    output = backbone.get_output_embeddings()
    if output is not None:
        backbone = views.wrapped(backbone, {views.name_of(backbone, output): only_where_read})
    options = {} if is_masked(backbone.config) else {"use_cache": False}
    stock_logits = backbone(inputs_embeds=inputs, attention_mask=mask, **options).logits
    return (stock_logits[0] if narrowed else stock_logits[row, column]).float()
