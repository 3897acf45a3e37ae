"""The backbone, the prompts, and the packed forward pass that joins them."""
