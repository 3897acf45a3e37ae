"""A reproducible companion to the CoRe and IGATE prompt-tuning papers."""

from coregate.allocation import ask_for_huge_pages, keep_few_kernels
from coregate.classifier import PromptClassifier
from coregate.data.fewshot import Split, few_shot
from coregate.data.tasks import Task, load_task
from coregate.export.tables import write_table
from coregate.readers.tables import Table, read_table
from coregate.settings import Settings

ask_for_huge_pages()
keep_few_kernels()

__all__ = [
    "PromptClassifier",
    "Settings",
    "Split",
    "Table",
    "Task",
    "few_shot",
    "load_task",
    "read_table",
    "write_table",
]
