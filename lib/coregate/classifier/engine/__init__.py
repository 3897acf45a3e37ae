"""How it is fast: packing, attention, the forward pass and the memory budget.

Nothing here changes a result. The tests hold it to plain transformers, in scores and in gradients.
"""
