"""What the papers say. Read sequence.py, contexts.py and losses.py for CoRe, gate.py for IGATE,
and prompts.py for both.

Shapes are written with B for the batch, T for tokens, P for the prompt's length, D for the model's
width and V for its vocabulary.
"""
