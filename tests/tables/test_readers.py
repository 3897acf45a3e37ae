"""Files as people save them give the clean file's rows, or an error that names the cause."""

import csv
import gzip
import io
import json
import re
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from coregate import Table, own_data, read_table
from coregate.classifier.encoding import TruncationWarning
from coregate.tables import grid

ROWS = [
    {"text": "A naïve café, “very” good; 5 €", "label": "NA"},
    {"text": 'Two\nlines, and a "quote"', "label": "None"},
    {"text": "=1+1", "label": "01"},
]
GRID = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def delimited(grid=GRID, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(grid)
    return file.getvalue()


def workbook(grid=GRID, **more_sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for sheet, lines in [
        (book.active, grid),
        *((book.create_sheet(n), g) for n, g in more_sheets.items()),
    ]:
        for line in lines:
            sheet.append(line)
    book.save(file)
    return file.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


TITLED = [["Reviews"], ["Exported on Monday"], [], *GRID]
SAME = {
    "plain.csv": delimited(),
    "UPPER.CSV": delimited(quoting=csv.QUOTE_ALL),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.csv": delimited(delimiter="\t"),
    "bars.txt": delimited(delimiter="|"),
    "declared.csv": "sep=;\r\n" + delimited(delimiter=";"),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf16-no-bom.csv": delimited().encode("utf-16-le"),
    "windows-lines.csv": delimited(lineterminator="\n").replace("\n", "\r\n"),
    "blank-rows.csv": delimited([[], *GRID[:2], ["", ""], [" "], *GRID[2:], []]),
    "title.csv": delimited(TITLED),
    "title-semicolons.csv": delimited([["Reviews, all of them", ""], *GRID], delimiter=";"),
    "header-spaces.csv": delimited([[" text ", "label\xa0"], *GRID[1:]]),
    "header-again.csv": delimited([*GRID[:2], GRID[0], *GRID[2:]]),
    "empty-columns.csv": delimited([["", *line, "", ""] for line in GRID]),
    "notes.csv": delimited([[*GRID[0], ""], *([*line, "check this"] for line in GRID[1:])]),
    "trailing.csv": delimited([GRID[0], *([*line, ""] for line in GRID[1:])]),
    "wide-title.csv": delimited([["Exported:", "Monday"], *GRID]),
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "plain.tsv": delimited(delimiter="\t"),
    "plain.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": pd.DataFrame(ROWS).to_json(),
    "by-index.json": pd.DataFrame(ROWS).to_json(orient="index"),
    "table.json": pd.DataFrame(ROWS).to_json(orient="table", index=False),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "bom.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "index.parquet": pd.DataFrame(ROWS, index=[5, 1, 9]).to_parquet(),
    "plain.xlsx": workbook(Empty=[]),
    "title.xlsx": workbook([[None, *line] for line in TITLED]),
}


@pytest.mark.parametrize("gzipped", [False, True], ids=["", "gzip"])
@pytest.mark.parametrize("name", SAME)
def test_an_ordinary_file_gives_the_clean_rows(tmp_path, name, gzipped):
    path = write(tmp_path, name, SAME[name])
    if gzipped:
        path = write(tmp_path, f"{name}.gz", gzip.compress(path.read_bytes()))
    assert read_table(path) == read_table(path, ["TEXT"]) == ROWS


WESTERN = [ROWS[0]["text"], "naïve", "£5 only", "Größe stimmt nicht", "Perché è così", "Blåbær"]
OTHER = {
    "cp1250": "Przesyłka dotarła późno, zażółć gęślą jaźń",
    "cp1251": "Посылка пришла вовремя",
    "cp1253": "Έφτασε αργά και ήταν ανοιχτό",
    "cp1257": "Užsakymas atkeliavo vėlai, o dėžė buvo pažeista ir šlapia",
    "cp874": "พัสดุมาถึงช้าและกล่องถูกเปิดแล้ว",
    "mac_roman": "La livraison était très en retard, et la boîte était abîmée à côté",
    "cp932": "これは日本語の文です",
    "cp949": "소포가 제시간에 도착했습니다",
}


@pytest.mark.parametrize(
    ("encoding", "text", "english_rows"),
    [("cp1252", text, rows) for text in WESTERN for rows in (3, 3000)]
    + [(encoding, text, 0) for encoding, text in OTHER.items()],
)
def test_another_encoding_is_refused_with_its_line_until_it_is_named(
    tmp_path, encoding, text, english_rows
):
    english = [["The parcel came a day late, and the box was open.", "0"]] * english_rows
    grid = [["text", "label"], *english, [text, "1"]]
    path = write(tmp_path, "a.csv", delimited(grid).encode(encoding))
    with pytest.raises(ValueError, match=f'line {len(grid)} is not utf-8.*encoding="cp1252"'):
        read_table(path)
    assert read_table(path, encoding=encoding)[-1]["text"] == text


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [2, 399])
def test_one_stray_byte_in_utf_8_garbles_nothing(tmp_path, name, ending, line):
    text = "Le colis est arrivé très tôt"
    lines = {
        "a.csv": ["text,label", *[f"{text},1"] * 400],
        "a.tsv": ["text\tlabel", *[f"{text}\t1"] * 400],
        "a.jsonl": [f'{{"text": "{text}"}}'] * 401,
    }[name]
    raw = [own.encode() for own in lines]
    raw[line - 1] = raw[line - 1].replace(b"colis", b"l\x92avis")
    with pytest.raises(ValueError, match=f"line {line} is not utf-8"):
        read_table(write(tmp_path, name, ending.encode().join(raw)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("filler", ["plain,0\n", "ééé,0\n", "éééé,0\n"])
def test_utf_8_is_no_guess_wherever_its_first_accent_stands(tmp_path, filler):
    path = write(tmp_path, "a.csv", "text,label\n" + filler * 40_000 + "café,1\n")
    assert read_table(path)[-1]["text"] == "café"


STRAY = ['"I love it', "meh", 'it is 5"', "ok"]
DOUBTFUL = {  # the content, and the line that the refusal names
    "lines.txt": ("text\n" + "\n".join(STRAY), 2),
    "tabs.tsv": ("text\tlabel\n" + "".join(f"{text}\t0\n" for text in STRAY), 2),
    "title.tsv": ("Export\ntext\tlabel\n" + "".join(f"{text}\t0\n" for text in STRAY), 3),
    "commas.csv": ("text,label\n" + "".join(f"{text},0\n" for text in STRAY), 2),
    "spaced.csv": ("text, label\n" + "".join(f"{text}, 0\n" for text in STRAY), 2),
    "prose.csv": ('text,label\n"Well, yes,0\nit is 5",1\n', 2),
    "spill.csv": ("kind,text,,\na,Hello,,\nb,Big sale, half price, today\n", 3),
    "spill.xlsx": (workbook([["text", "kind"], ["a", "b"], ["c", "d", "e"]]), 3),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_where_rows_might_merge_or_a_cell_be_lost_the_line_is_refused(tmp_path, name):
    content, line = DOUBTFUL[name]
    with pytest.raises(ValueError, match=f"{name}: .*line {line} "):
        read_table(write(tmp_path, name, content))


@pytest.mark.parametrize("word", ["label", "text", "Label"])
@pytest.mark.parametrize("columns", [[], ["label"]])
def test_a_cell_that_says_a_column_s_name_is_no_header(tmp_path, word, columns):
    path = write(tmp_path, "a.csv", f"text,label\nWhat is this?,a\n{word},b\nA third,a\n")
    assert [row["text"] for row in read_table(path, columns)] == ["What is this?", word, "A third"]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for line in [["label", "text"], *(["ab"[i // 3], f"text {i}"] for i in range(6))]:
        book.active.append(line)
    for cells in ("A2:A4", "A5:A7"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert [row["label"] for row in read_table(tmp_path / "a.xlsx")] == list("aaabbb")


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_separator_in_every_text_of_a_single_column_is_text(tmp_path, name, separator):
    texts = [f"hello{separator} world", f"good{separator} thanks", f"bad{separator} sorry"]
    rows = read_table(write(tmp_path, name, "\n".join(["text", *texts])))
    assert rows == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("first", "names"), [("message", ["message"]), ("My export", ["name", "kind"])]
)
def test_one_word_above_prose_is_its_header_and_several_are_a_title(tmp_path, first, names):
    path = write(tmp_path, "a.csv", f"{first}\nname, kind\nfoo, a\nbar, b\n")
    assert list(read_table(path)[0]) == names
    assert list(read_table(path, [first])[0]) == [first]


@pytest.mark.parametrize(
    "start", ["Label\n\ntext,label", "My export\ntext, label", "A\ntext, kind"]
)
def test_a_title_is_skipped_whatever_it_says(tmp_path, start):
    rows = read_table(write(tmp_path, "a.csv", f"{start}\nfoo, a\nbar, b\n"))
    assert [row["text"] for row in rows] == ["foo", "bar"]


@pytest.mark.parametrize("lines", [7, 3000])
def test_long_texts_with_another_separator_in_them_do_not_mislead(tmp_path, lines):
    text = "\n".join(["It came late; it was broken; I sent it back"] * lines)
    path = write(tmp_path, "a.csv", delimited([["review", "sentiment"], *[[text, "bad"]] * 20]))
    assert read_table(path) == [{"review": text, "sentiment": "bad"}] * 20


def test_a_file_whose_only_line_is_a_text_has_no_header(make, tmp_path):
    model = make(template="{soft} {text}{answer}")
    with pytest.raises(ValueError, match="it has no header"):
        model.predict(write(tmp_path, "a.txt", "This is the only text"))
    assert model.predict(write(tmp_path, "b.txt", "text\n")) == []


def test_a_table_without_a_header_is_told_so_briefly(tmp_path):
    lines = ["garden;'Roses bloom; lawns do not.'", "kitchen;The dough rests.", "garden;It froze."]
    path = write(tmp_path, "a.csv", "\n".join([*lines, "kitchen;The bread is warm."]))
    assert {len(row) for row in read_table(path)} == {2}
    with pytest.raises(ValueError, match="seems to have no header: 'garden' heads one of its 2"):
        own_data.labelled(path)


def test_a_row_with_several_labels_is_refused():
    rows = [{"text": f"my note number {i}", "label": "ab"[i % 2]} for i in range(8)]
    with pytest.raises(ValueError, match="Row 8 has several labels in 'label'"):
        own_data.labelled([*rows, {"text": "one more note", "label": ["a", "b"]}])


def test_an_encoding_or_a_sheet_can_be_named(tmp_path):
    path = write(tmp_path, "a.csv", "text\nżółć\n".encode("cp1250"))
    assert read_table(path, encoding="cp1250") == [{"text": "żółć"}]
    assert read_table(write(tmp_path, "a.xlsx", workbook([["x"]], Rows=GRID)), sheet="Rows") == ROWS


def test_a_tsv_without_quoting_keeps_its_marks(tmp_path):
    path = write(tmp_path, "a.tsv", 'text\tlabel\n"Hi," she said\t1\n"Well"\t0\n')
    assert [row["text"] for row in read_table(path)] == ['"Hi," she said', '"Well"']


def test_a_letter_s_lines_are_one_text(tmp_path):
    rows = [{"text": "Dear Sir,\nthanks", "label": "1"}, {"text": "No, really\nno", "label": "0"}]
    assert read_table(write(tmp_path, "a.csv", pd.DataFrame(rows).to_csv(index=False))) == rows


def test_a_single_column_is_not_split(tmp_path):
    path = write(tmp_path, "a.csv", "Inbox\ntext\na; b\nc; d\ne; f\n")
    assert [row["text"] for row in read_table(path, ["text"])] == ["a; b", "c; d", "e; f"]


def test_a_null_character_in_a_text_is_kept(tmp_path):
    path = write(tmp_path, "a.csv", delimited([*GRID, *GRID[1:] * 9, ["a\0b", "0"]]))
    assert read_table(path)[-1]["text"] == "a\0b"


def test_an_empty_text_is_a_row(tmp_path):
    rows = [{"text": "a"}, {"text": ""}, {"text": "b"}]
    assert (
        read_table(write(tmp_path, "a.csv", pd.DataFrame(rows).to_csv(index=False) + "\n")) == rows
    )


def test_one_line_of_json_lines_is_one_row(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "cut \\ud83d", "spans": [{"at": 1}]}')
    assert read_table(path) == [{"text": "cut \ufffd", "spans": [{"at": 1}]}]


def test_half_a_character_is_read_as_unknown(make):
    model = make(template="{soft}{text}{answer}")
    assert model.predict_proba([{"text": "\ud83d"}]).equals(
        model.predict_proba([{"text": "\ufffd"}])
    )


def test_a_formula_gives_its_result_even_if_that_is_empty(tmp_path):
    plain = zipfile.ZipFile(io.BytesIO(workbook([["text", "label"], ["a", "=T(Z1)"]])))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as calculated:
        for name in plain.namelist():
            calculated.writestr(name, plain.read(name).replace(b'<c r="B2"', b'<c r="B2" t="str"'))
    assert read_table(tmp_path / "a.xlsx") == [{"text": "a", "label": ""}]


def test_a_workbook_s_numbers_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for line in [list("abcde"), [1.0, 1, True, 0.5, None]]:
        book.active.append(line)
    book.active["B2"].number_format = "00"
    book.save(tmp_path / "a.xlsx")
    assert list(read_table(tmp_path / "a.xlsx")[0].values()) == ["1", "01", "TRUE", "0.5", ""]


BAD = {
    "ragged.csv": ("text,label\na,0\nb,0\nc, d,1\n", "line 4 has 3 cells"),
    "footer.csv": ("text,label\na,0\nb,0\nTotal: 2\n", "line 4 has 1 cells"),
    "commas.csv": ("text,kind\na, b,0\nc, d,0\ne, f,1\n", "line 2 has 3 cells"),
    "open-quote.csv": ('text,label\n"a,0\nb,0\n', "at line 2"),
    "mixed.csv": (
        ("é,0\n" * 40_000).encode() + "é,1\n".encode("cp1252"),
        "line 40001 is not utf-8",
    ),
    "cut.csv.gz": (gzip.compress(delimited().encode())[:-12], "ended before"),
    "workbook.csv": (workbook(), "line 1 is not utf-8"),
    "text.xlsx": (delimited(), "not a zip file"),
    "sheets.xlsx": (workbook(More=GRID), r"the sheets \['Sheet', 'More'\] all hold cells"),
    "text.parquet": (delimited(), "Parquet"),
    "lists.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows"),
    "splits.json": (json.dumps({"train": GRID, "test": GRID}), "several lists of rows"),
    "by-id.json": (json.dumps({"a": ROWS[0], "b": ROWS[1]}), "may name rows or columns"),
    "no-header.tsv": ("a text\t1\t1\nanother\t1\t0\n", "it has no header"),
    "stray-byte.csv": (
        "text,label\nŽluťoučký kůň,1\n这个很好,1\n".encode() * 9 + b"caf\xe9,0\n",
        "line 28 is not utf-8",
    ),
    "deep.json": ("[" * 100_000, "recursion"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_or_ambiguous_file_is_named_with_the_cause(tmp_path, name):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{BAD[name][1]}"):
        read_table(write(tmp_path, name, BAD[name][0]))


cell = st.text(st.sampled_from(list("ab é,;|\t\n\"'=0")), max_size=8).map(lambda text: f"x{text}y")


@given(
    body=st.lists(
        st.tuples(cell, st.sampled_from(["NA", "None", "01", "1.0"])), min_size=1, max_size=6
    ),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["Title"]], [["Title", ""], []]]),
    columns=st.sampled_from([[], ["text"]]),
)
def test_whatever_csv_writes_is_read_back(
    tmp_path_factory, body, separator, line_end, encoding, title, columns
):
    text = delimited([*title, GRID[0], *body], delimiter=separator, lineterminator=line_end)
    path = write(tmp_path_factory.getbasetemp(), "any.csv", text.encode(encoding))
    # Lines that each look like a row are refused, as possibly lying between two stray marks.
    assume(not any(re.match(f".*{separator}[^ \n].*\n", text) for text, _ in body))
    assert read_table(path, columns) == [dict(zip(GRID[0], line, strict=True)) for line in body]


@given(name=st.sampled_from(list(SAME)), place=st.integers(0, 10_000), junk=st.binary(max_size=9))
def test_a_damaged_file_gives_rows_or_a_value_error(tmp_path_factory, name, place, junk):
    path = write(tmp_path_factory.getbasetemp(), name, SAME[name])
    raw = path.read_bytes()
    path.write_bytes(raw[: place % len(raw)] + junk + raw[place % len(raw) + 4 :])
    try:
        assert all(isinstance(row, dict) for row in read_table(path))
    except ValueError as error:
        assert str(error).startswith(f"Cannot read {path}")


def test_stray_case_and_spaces_give_the_clean_result(make, tmp_path):
    words = {"good": "yes", "very bad": "no", 1: "maybe"}
    model = make(template="{soft} {text}{answer}", label_words=words)
    clean = write(tmp_path, "a.csv", "text,label\na,good\nb,very bad\nc,1\n")
    stray = write(tmp_path, "b.csv", " Text ;LABEL\na;Good \nb; VERY  bad\nc;1.0\n")
    assert repr(model.show(stray)) == repr(model.show(clean))
    assert model.loss(stray) == model.loss(clean)


def test_a_spelling_that_fits_two_labels_is_refused(make):
    model = make(template="{soft} {text}{answer}", label_words={"us": "yes", "US": "no"})
    assert repr(model.show([{"text": "a", "label": "US "}])).endswith("[answer: no]")
    with pytest.raises(ValueError, match=r"'Us', which may mean any of \['us', 'US'\]"):
        model.fit([{"text": "a", "label": "Us"}])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.json.gz", "a.xlsx", "a.parquet"])
def test_a_file_over_the_limit_is_refused_however_well_it_is_packed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(grid, "MAX_FILE_BYTES", 100_000)
    path = write(tmp_path, name, gzip.compress(b"text\n" * 50_000))
    if name == "a.xlsx":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("sheet.xml", " " * 250_000)
    if name == "a.parquet":
        pd.DataFrame({"text": ["x" * 500] * 500}).to_parquet(path)
    assert path.stat().st_size < 5_000
    with pytest.raises(ValueError, match="more than the limit of 100,000 bytes"):
        read_table(path)


@pytest.mark.parametrize("kind", ["string", "category"])
def test_one_text_that_parquet_repeats_is_counted_without_being_unpacked(tmp_path, kind):
    once = pyarrow.DictionaryArray.from_arrays([0] * 3000, ["x" * 900_000])
    options = {"store_schema": kind == "category", "compression": "zstd"}
    pyarrow.parquet.write_table(pyarrow.table({"text": once}), tmp_path / "a.parquet", **options)
    with pytest.raises(ValueError, match="more than the limit"):
        read_table(tmp_path / "a.parquet")
    assert pyarrow.default_memory_pool().max_memory() < 500e6  # the texts would take 2,700e6


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", None])
def test_a_field_over_the_limit_is_refused(make, tmp_path, name):
    rows = [{"text": "x" * (grid.MAX_FIELD_CHARACTERS + 1)}]
    if name:
        rows = write(
            tmp_path, name, f"text\n{rows[0]['text']}" if name == "a.csv" else json.dumps(rows[0])
        )
    with pytest.raises(ValueError, match="longer than the limit of 10,000,000 characters"):
        make(template="{soft}{text}{answer}").predict(rows)


@pytest.mark.parametrize(
    ("architecture", "gap"), [("gpt2", 1), ("roberta", 1), ("bert", 1), ("bert", 90)]
)
def test_a_very_long_field_is_cut_without_tokenizing_it_all(
    make, rows, tmp_path, monkeypatch, architecture, gap
):
    model = make(model=architecture, template="{soft} {text}{answer}", max_length=64)
    words = " ".join(row["premise"] for row in rows).replace(" ", " " * gap) + " "
    path = write(tmp_path, "a.csv", delimited([["text"], [words * (2_000_000 // len(words))]]))
    tokenize, seen = model.encoder.pieces.alone, []
    monkeypatch.setattr(model.encoder.pieces, "alone", lambda x: seen.extend(x) or tokenize(x))
    with pytest.warns(TruncationWarning, match="1 of 1 rows were cut"):
        found = model.predict_proba(path)
        assert sum(map(len, seen)) < 100_000
        assert found.equals(model.predict_proba([{"text": words * 2}]))


def test_prediction_holds_a_few_rows_at_a_time(make, tmp_path):
    model = make(template="{soft} {text}{answer}", max_length=4, token_budget=256)

    def peak(count):
        grid = [["text", "unused"], *([f"{i}", "x" * 2000] for i in range(count))]
        table = Table(write(tmp_path, "a.csv", delimited(grid)))
        tracemalloc.start()
        try:
            assert len(model.predict(table)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with pytest.warns(TruncationWarning):
        assert peak(2400) - peak(800) < 1600 * 200  # a tenth of the added rows' size


def test_a_bad_last_row_is_found_before_any_is_scored(make, rows):
    model = make()
    model.backbone.base_model.register_forward_pre_hook(lambda *_: pytest.fail("scored"))
    with pytest.raises(ValueError, match="Row 700 has no column 'hypothesis'"):
        model.predict([*rows * 100, {"premise": "a"}])
