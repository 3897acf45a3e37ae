"""Rows to score, encoded a few at a time, so that memory does not grow with their number."""

from collections.abc import Iterator, Sequence

from coregate.data.encoding import Encoder
from coregate.data.rows import Rows, in_chunks, source, texts
from coregate.models.sequence import Example


class ExampleStream:
    """The examples of `rows`, each of which is to follow `demonstrations`.

    All rows are checked first, so that a bad last one wastes no scoring.
    """

    def __init__(
        self, rows: Rows, encoder: Encoder, demonstrations: Sequence[Example] = ()
    ) -> None:
        self.encoder, self.demonstrations = encoder, demonstrations
        self.rows = source(rows, encoder.template.columns)
        self.count = 0
        self.truncated = 0  # known once the examples have been gone through
        encoder.check_follows([], demonstrations)
        for first, chunk in in_chunks(self.rows):
            for column in encoder.template.columns:
                texts(chunk, column, first)
            self.count += len(chunk)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Example]:
        self.truncated = 0
        for first, chunk in in_chunks(self.rows):
            examples = self.encoder.encode(chunk, first=first)
            self.encoder.check_follows(examples, self.demonstrations)
            self.truncated += sum(example.truncated for example in examples)
            yield from examples
