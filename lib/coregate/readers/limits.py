"""How much a file may hold. Both limits lie far above real use, and stop what would never end."""

MAX_FILE_BYTES = 2_000_000_000  # once decompressed
MAX_FIELD_CHARACTERS = 10_000_000


def check_size(size: int) -> None:
    """Refuse a file that holds `size` bytes or more."""
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes once decompressed; "
            "split it into several files"
        )


def check_length(length: int, what: str) -> None:
    """Refuse a field or a line of this length. `what` names it."""
    if length > MAX_FIELD_CHARACTERS:
        raise ValueError(
            f"{what} is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters. "
            "Shorten it; the model reads only its beginning."
        )
