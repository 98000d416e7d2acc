"""Quoting styles, row names and second header lines in delimited files."""

import csv
from pathlib import Path

import pandas as pd
import pytest

from optuna_nrga.cli.options import make_parser
from optuna_nrga.cli.training_file import load_training_file
from optuna_nrga.io.data_file import Dialect

parametrize_separator = pytest.mark.parametrize("sep", [",", ";", "\t", "|", " "])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_training_file(text, *options):
    Path("train.txt").write_text(text, encoding="utf-8")
    return load_training_file(make_parser().parse_args(["tune", "train.txt", *options]))


def read_features(schema, text):
    Path("new.txt").write_text(text, encoding="utf-8")
    features = schema.extract_features(schema.read_file(Path("new.txt"), Dialect()))
    return pd.DataFrame(features).to_numpy().tolist()


def assert_matches_table(data, table):
    schema = data.schema
    assert schema.feature_names == ["Size cm", "weight", "colour"]
    assert data.X.to_numpy().tolist() == table[schema.feature_names].to_numpy().tolist()
    assert [schema.labels[code] for code in data.y] == table.kind.tolist()


def format_as_r(table, sep, row_name="{}", quoting=csv.QUOTE_NONNUMERIC):
    table = table.rename(index=lambda index: row_name.format(index + 1))
    return table.to_csv(sep=sep, index_label=False, quoting=quoting)


def quote_lines(text):
    return "".join('"' + line.replace('"', '""') + '"\n' for line in text.splitlines())


@parametrize_separator
@pytest.mark.parametrize("row_name", ["{}", "Mazda RX{}"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL])
def test_r_row_names_are_excluded(sep, row_name, quoting, table):
    data = read_training_file(format_as_r(table, sep, row_name, quoting))
    assert_matches_table(data, table)
    for row_count in (1, 2, 60):
        text = format_as_r(table.drop(columns="kind")[:row_count], sep, row_name, quoting)
        expected = data.X[:row_count].to_numpy().tolist()
        assert read_features(data.schema, text) == expected


@parametrize_separator
def test_r_row_names_with_one_feature(sep, table):
    schema = read_training_file(format_as_r(table[["weight", "kind"]], sep)).schema
    text = format_as_r(table[["weight"]], sep)
    assert read_features(schema, text) == table[["weight"]].to_numpy().tolist()


@pytest.mark.parametrize("first_column", ["Size cm", "weight"])
def test_short_header_without_row_names_is_rejected(first_column, table):
    rows = table.drop_duplicates("Size cm")[[first_column, "colour", "kind"]]
    with pytest.raises(ValueError, match="Line 1 has 2 cells"):
        read_training_file("x,colour\n" + rows.to_csv(index=False, header=False))


@parametrize_separator
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL])
def test_single_quotes_enclose_cells(sep, quoting, table):
    table = table.replace({"blue": f"blue{sep}green", "grün": "O'Brien"})
    text = table.to_csv(index=False, sep=sep, quotechar="'", quoting=quoting)
    assert_matches_table(read_training_file(text), table)


@parametrize_separator
@pytest.mark.parametrize("words", [("O'Brien", "'tis"), ("'tis", "dogs'"), ("'n'", "'tis")])
def test_apostrophes_are_text(sep, words, table):
    table = table.replace({"blue": words[0], "grün": words[1], "large": "cats'"})
    assert_matches_table(read_training_file(table.to_csv(index=False, sep=sep)), table)


def test_apostrophe_after_the_sample_is_text(table):
    table = pd.concat([table] * 5, ignore_index=True)
    table.loc[[3, 290], "colour"] = "'n'", "'tis"
    assert_matches_table(read_training_file(table.to_csv(index=False)), table)


def test_unescaped_apostrophe_in_single_quotes_is_rejected(table):
    table.loc[4, "colour"] = "O'Brien"
    text = table.to_csv(index=False, quotechar="'", quoting=csv.QUOTE_ALL).replace("''", "'")
    with pytest.raises(ValueError, match="single quotes, but line 6"):
        read_training_file(text)


@parametrize_separator
@pytest.mark.parametrize("quoting", [csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL])
def test_quoted_lines_are_unquoted(sep, quoting, table):
    table = table.replace({"blue": f'blue{sep}"green"'})
    text = quote_lines(table.to_csv(index=False, sep=sep, quoting=quoting))
    data = read_training_file(text)
    assert_matches_table(data, table)
    assert read_features(data.schema, text) == data.X.to_numpy().tolist()


def test_one_quoted_line_is_rejected(table):
    lines = table.to_csv(index=False).splitlines(keepends=True)
    lines[5] = quote_lines(lines[5])
    with pytest.raises(ValueError, match="Line 6 is enclosed in quotes"):
        read_training_file("".join(lines))


@pytest.mark.parametrize("header", [True, False])
def test_single_quoted_column_is_not_split(header):
    table = pd.DataFrame(
        {"review": [f"good, number {index}" for index in range(60)], "y": ["a", "b"] * 30}
    )
    schema = read_training_file(table.to_csv(index=False)).schema
    text = table.review.to_csv(index=False, header=header)
    assert read_features(schema, text) == table[["review"]].to_numpy().tolist()


@parametrize_separator
@pytest.mark.parametrize("units", [["cm", "-", "kg", "-"], ["[cm]", "", "", ""], ["cm", "-", "g"]])
def test_units_row_is_rejected(sep, units, table):
    text = table.to_csv(index=False, sep=sep).replace("\n", f"\n{sep.join(units)}\n", 1)
    with pytest.raises(ValueError, match=r"Line 2 .* second header line.*'Size cm'\. Delete"):
        read_training_file(text)


def test_category_in_the_first_row_is_not_a_unit():
    text = "doors,kind\nmore,a\n" + "2,a\n4,b\n" * 10
    assert len(read_training_file(text, "--categorical", "doors").y) == 21


@pytest.mark.parametrize("indices", [[3], [290], [3, 5], [3, 290]])
def test_unpaired_quotes_between_tabs_are_text(indices, table):
    table = pd.concat([table] * 5, ignore_index=True)
    table.loc[indices, "colour"] = '"blue'
    text = table.to_csv(index=False, sep="\t", quoting=csv.QUOTE_NONE, quotechar="'")
    assert_matches_table(read_training_file(text), table)


def test_paired_quotes_between_tabs_enclose_cells(table):
    table.loc[4, "colour"] = 'a "b"\tc\nd'
    assert_matches_table(read_training_file(table.to_csv(index=False, sep="\t")), table)
