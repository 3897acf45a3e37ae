"""The two papers, in plain PyTorch. Nothing here imports the rest of coregate.

CoRe is in sequence.py, contexts.py and losses.py, with sampling.py for its Table 4 and osgr.py for
its Table 3. IGATE is in gate.py, and prompts.py serves both.

Shapes are written with B for the batch, T for tokens, P for the prompt's length, D for the model's
width and V for its vocabulary.
"""
