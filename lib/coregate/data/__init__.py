"""Benchmarks, their splits and a user's rows."""
