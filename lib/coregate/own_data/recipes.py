"""The few lines of Python that make a contender which needs no saved model."""

from coregate.classifier import PromptClassifier
from coregate.own_data.columns import Labelled
from coregate.paths import shown_path
from coregate.readers.tables import Table


def lines_for_simple(kind: str, table: Table, data: Labelled) -> str:
    """A program that fits a `SimpleClassifier` on the whole table, and calls it `model`."""
    columns = f"{data.text_columns!r}, {data.label_column!r}"
    given = {"encoding": table.encoding, "sheet": table.sheet}
    options = "".join(f", {name}={value!r}" for name, value in given.items() if value)
    named = [*data.text_columns, data.label_column]
    return (
        "from coregate import Table, own_data\n\n"
        f"table = Table({shown_path(table.path)!r}, {named!r}{options})\n"
        f"data = own_data.labelled(table, {columns})\n"
        f"model = own_data.SimpleClassifier({kind!r}, {columns}).fit(data.rows)\n"
        "model.predict(data.rows)  # or any other rows with these columns\n"
    )


def lines_for_untrained(model: PromptClassifier) -> str:
    """A program that builds this classifier as it is before training, and calls it `model`."""
    settings = model.settings
    return (
        "from coregate import PromptClassifier\n\n"
        f"model = PromptClassifier(\n    {settings.model!r},\n    {settings.template!r},\n"
        f"    {settings.label_words!r},\n    label_column={settings.label_column!r},\n"
        f"    prompt={settings.prompt!r},\n    seed={settings.seed},\n)\n"
    )
