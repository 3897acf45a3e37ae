"""Small helpers that know nothing of prompts."""
