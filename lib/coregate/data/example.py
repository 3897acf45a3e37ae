"""One row as the model reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    """One row in its template, without its label word."""

    ids: list[int]  # soft slot k is stored as ~k, which is negative
    kinds: list[str]  # for each id: "field", "literal", "soft", "special", or "answer" for a mask
    label: int | None  # the class index, where the row is used for training
    truncated: bool
    weight: float = 1.0  # by which its loss counts in training

    def positions(self, kind: str) -> list[int]:
        """Where the ids of one kind stand."""
        return [position for position, found in enumerate(self.kinds) if found == kind]

    @property
    def prompt_positions(self) -> list[int]:
        """What a gate multiplies: the soft slots or, without any, the template's own tokens."""
        return self.positions("soft") or self.positions("literal")

    places, prompt_places = positions, prompt_positions  # their released names
