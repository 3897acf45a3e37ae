"""`PromptClassifier`, and all that only it needs. Start at prompt_classifier.py.

This file imports nothing, so that the settings can be read without torch.
"""
