"""File formats. Nothing here knows about models."""
