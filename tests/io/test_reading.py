"""Each file format gives the same features as the default CSV, or a specific error message."""

import bz2
import gzip
import io
import lzma
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import Pipeline

from optuna_nrga.cli.options import make_parser
from optuna_nrga.cli.training_file import load_training_file
from optuna_nrga.io import make_preprocessing_steps


@pytest.fixture
def read_content(tmp_path):
    """A function that writes text or bytes to a file, and reads it as `tune` does."""

    def write_and_read(content, *options, name="rows.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_training_file(make_parser().parse_args(["tune", str(path), *options]))

    return write_and_read


def format_csv(table, **options):
    return table.to_csv(**{"index": False} | options)


def replace_cell(table, column, cell, row=4):
    table = table.astype(object)
    table.loc[row, column] = cell
    return table


def assert_matches_table(data, table):
    expected = table[["Size cm", "weight", "colour"]].to_numpy().tolist()
    assert data.X.to_numpy().tolist() == expected
    assert [data.schema.labels[code] for code in data.y] == table.kind.tolist()


SERIALIZERS = {
    "default": format_csv,
    "semicolons": lambda table: format_csv(table, sep=";"),
    "tabs": lambda table: format_csv(table, sep="\t"),
    "decimal commas": lambda table: format_csv(table, sep=";", decimal=","),
    "quoted decimal commas": lambda table: format_csv(table, decimal=","),
    "no header": lambda table: format_csv(table, header=False),
    "no header, decimal commas": lambda table: format_csv(
        table, header=False, sep=";", decimal=","
    ),
    "byte-order mark": lambda table: "\ufeff" + format_csv(table),
    "Windows line endings": lambda table: format_csv(table, lineterminator="\r\n"),
    "mixed line endings": lambda table: format_csv(table).replace("\n", "\r\n", 7),
    "empty rows": lambda table: (
        "\n" + format_csv(table).replace("small\n", "small\n\n  \n,,,\n", 3) + "\n,,,\n"
    ),
    "title": lambda table: "Sizes, as measured\n\n" + format_csv(table),
    "padded title": lambda table: "Sizes;;;\n;;;\n" + format_csv(table, sep=";"),
    "spaces": lambda table: format_csv(table).replace(",", " , "),
    "quotes after spaces": lambda table: format_csv(table, quoting=1).replace(",", ", "),
    "trailing separators": lambda table: format_csv(table).replace("\n", ",\n"),
    "row names": lambda table: format_csv(table, index=True),
    "combining accents": lambda table: format_csv(table).replace("ü", "u\u0308", 2),
    "trailing separators below the header": lambda table: (
        format_csv(table).replace("l\n", "l,\n").replace("e\n", "e,\n")
    ),
    "pipes": lambda table: format_csv(table, sep="|"),
    "repeated spaces": lambda table: (
        "  " + format_csv(table, sep=" ").replace(" 1", "   1").replace("\n", " \n ")
    ),
    "old Mac line endings": lambda table: format_csv(table, lineterminator="\r"),
    "UTF-16": lambda table: format_csv(table, sep="\t").encode("utf-16"),
    "UTF-32": lambda table: format_csv(table).encode("utf-32"),
    "exponents": lambda table: format_csv(table, float_format="%.3e"),
}


@pytest.mark.parametrize("variant", SERIALIZERS)
def test_csv_variant_gives_the_same_data(variant, read_content, table):
    assert_matches_table(read_content(SERIALIZERS[variant](table)), table)


@pytest.mark.parametrize("name", ["rows.CSV.GZ", "rows.tsv.gz", "rows [1].data.gz"])
def test_gzip_file_is_read_regardless_of_its_name(name, read_content, table):
    assert_matches_table(
        read_content(gzip.compress(format_csv(table, sep="\t").encode()), name=name), table
    )


def test_columns_are_selected_by_case_insensitive_name_or_number(read_content, table):
    text = format_csv(table[["kind", "weight", "Size cm", "colour"]]).replace("kind", " KIND ")
    assert read_content(text, "--target", "kind", "--drop", "size_CM").schema.numeric == ["weight"]
    assert read_content(text, "--target", "1", "--drop", "2").schema.numeric == ["Size cm"]


def test_arff_attribute_types_determine_column_types(read_content, table):
    rows = format_csv(table, header=False).replace("dark red", "'dark red'")
    text = (
        "% A comment\n@RELATION r\n@ATTRIBUTE 'Size cm' REAL\n"
        "@attribute colour {'dark red', blue, grün}\n@attribute weight integer\n"
        f"@attribute kind {{small, large}}\n@data\n{rows}"
    )
    assert_matches_table(read_content(text, name="rows.arff"), table)
    nominal_data = read_content(text.replace("integer", str(set(range(30)))), name="rows.arff")
    assert nominal_data.schema.categorical == ["colour", "weight"]


def test_header_is_detected_without_numeric_columns(read_content, table):
    frame = table[["colour", "kind"]]
    assert (
        len(read_content(format_csv(frame)).y)
        == len(read_content(format_csv(frame, header=False)).y)
        == 60
    )


@pytest.mark.parametrize("cell", ["", "?", "NA", "n/a", "NaN"])
@pytest.mark.parametrize("header", [True, False])
def test_missing_value_texts_become_nan(cell, header, read_content, table):
    X = read_content(format_csv(replace_cell(table, "Size cm", cell, row=0), header=header)).X
    assert np.flatnonzero(X[0].isna()).tolist() == [0]
    assert len(X) == 60


def test_rows_without_a_target_are_excluded_and_counted(read_content, table, capsys):
    assert len(read_content(format_csv(replace_cell(table, "kind", "?"))).y) == 59
    assert "no target: 1" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["about 5", "#DIV/0!", "inf", "12,34.5", "5 cm", "1_0", "1e999"])
def test_invalid_number_error_names_column_and_row(cell, read_content, table):
    with pytest.raises(ValueError, match=re.escape(f"Column 'Size cm', row 6: {cell!r}")):
        read_content(format_csv(replace_cell(table, "Size cm", cell)))


@pytest.mark.parametrize("template", ["{} kg", "{}kg", "{}%", "${}", "1,{:03}", "1 {:03}"])
def test_numbers_with_units_or_grouping_are_rejected(template, read_content, table):
    with pytest.raises(ValueError, match="Column 'weight', row 2"):
        read_content(format_csv(table.assign(weight=table.weight.map(template.format))))


def test_categorical_option_overrides_the_numeric_type(read_content, table):
    text = format_csv(replace_cell(table, "weight", "30+"))
    assert read_content(text, "--categorical", "weight").schema.categorical == ["colour", "weight"]


@pytest.mark.parametrize(
    ("values", "task", "class_count"),
    [
        ([3, 4, 5, 8] * 15, None, 4),
        (["1", "+1", "1.0", "-1"] * 15, None, 2),
        (np.arange(60) // 2, None, 0),
        (np.arange(60) // 5, None, 12),
        (np.arange(60) // 5 + 20, None, 0),
        (["1.1", "1.10", "01.1"] * 20, "classification", 3),
        ([f"{index // 5 + 7:03}" for index in range(60)], None, 12),
        (["TRUE", "FALSE"] * 30, None, 2),
        (np.arange(60) / 4 % 2, None, 0),
        ([3, 4, 5, 8] * 15, "regression", 0),
        (np.arange(60) // 4, "classification", 15),
    ],
)
def test_task_and_class_count_are_inferred_from_the_target(
    values, task, class_count, read_content, table
):
    options = ["--task", task] if task else []
    data = read_content(format_csv(table.assign(kind=values)), *options)
    assert len(data.schema.labels) == class_count


def test_identifier_columns_are_excluded_or_reported(read_content, table, capsys):
    table.insert(0, "id", np.arange(60))
    table.insert(1, "name", [f"row {index}" for index in range(60)])
    assert read_content(format_csv(table)).schema.categorical == ["colour"]
    report = capsys.readouterr().err
    assert "Excluded columns: name (unique text in every row)" in report
    assert "id has a unique integer in every row" in report
    assert read_content(format_csv(table), "--drop", "id").schema.numeric == ["Size cm", "weight"]
    assert "id (dropped)" in capsys.readouterr().err


def test_one_hot_feature_count_is_limited(read_content):
    names = [f"n{index // 2}" for index in range(4000)]
    data = read_content(format_csv(pd.DataFrame({"name": names, "kind": ["a", "b"] * 2000})))
    pipeline = Pipeline(make_preprocessing_steps(data.schema, data.X, plain_scaling=False))
    assert pipeline.fit_transform(data.X).shape == (4000, 100)


def test_libsvm_file_with_large_indices_stays_sparse(read_content):
    text = "\ufeff+1 0:2 2000000000:1\r\n\r\n-1 5:3 # a comment\r\n"
    data = read_content(text, name="rows.txt")
    assert (data.schema.indices, data.schema.labels) == ([0, 5, 2_000_000_000], ["-1", "1"])
    assert data.X.toarray().tolist() == [[2, 0, 1], [0, 3, 0]]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "x,y\n", "no data rows"),
        ("a.csv", "x,y\n1,é\n".encode("cp1252"), "not UTF-8.*--encoding"),
        ("a.csv", "x,y\n1,a\n2,b\n3,a,7\n4,b\n", "Line 4 has 3 cells"),
        ("a.csv", "x,z,y\n1,2,a\n2,1,b\n3,a\n4,5,b\n", "Line 4 has 2 cells"),
        ("a.csv", "1,a\n2,b\n" + "3,4,a\n4,5,b\n" * 9, "Line 1 has 2 cells"),
        ("a.csv", "x,y\n" + "1,a\n2,b\n" * 150 + '3,"a\n4,b\n5,a\n', "opens on line 302"),
        ("a.csv", "x;y\n950;a\n1.200;b\n", "thousands or decimals"),
        (
            "a.arff",
            "@relation r\n@attribute x {a}\n@data\n5%s\n",
            "'5' is not a valid value.*line 4",
        ),
        ("a.csv", "x,x,y\n1,2,a\n2,3,b\n", "Several columns are named 'x'"),
        ("a.csv", "x:y\n1:2\n3:4\n", "one column.*--sep"),
        ("a.csv", "x,y\n1,a\n2,a\n", "only one class"),
        ("a.csv", "x,y\n" + "1,no\n2,yes\n" * 10 + "3,Yes\n", "row 22: 'Yes' looks like"),
        (
            "a.csv",
            "x,y\n" + "".join(f"1,n{index}\n" for index in range(30)),
            "30 classes in 30 rows",
        ),
        ("a.csv.gz", gzip.compress(b"x,y\n1,2\n", mtime=0)[:-9], "not a valid .gz file"),
        ("a.arff", "@relation r\n@attribute x real\n@data\nword\n", "not valid ARFF"),
        ("a", "1 1:2\n0 2:1 1:3\n", "not in LIBSVM format.*sorted"),
        ("a", "1 99999999999:2\n", "not in LIBSVM format"),
        ("a", "1 1:2\n0 1:nan\n", "Row 2"),
        (
            "a",
            "1 0:1 1:4 2:2 3:1\n0 0:2 1:2 2:5 3:1\n1 0:3 1:1 2:1 3:3\n",
            "precomputed kernel format",
        ),
        ("a.csv", "x,y\n" + "1,1.1\n2,1.10\n3,1.2\n" * 5, "as 1.1 and 1.10.*--task"),
        ("a.csv", "x,y\n01/02/2020,a\n03/04/2020,b\n", "day or the month first"),
        ("a.csv", "x,y\n2020-01-02,a\n2020-01-03,b\nsoon,a\n", "row 4: 'soon' is not a date"),
        ("a.csv", "x,y\n" + "1,0\n2,1\n" * 200 + "3\n4,0,1\n", "Line 402 has 1 cells"),
        ("a.csv", "x,y\n1,a\n".encode("utf-16-le"), "NUL bytes.*--encoding"),
        ("a.arff", "@relation r\n@attribute x real\n@data\n1,{3}\n", "weight 3"),
        ("a.xlsx", "x,y\n", "Excel workbook"),
        ("a.parquet", "x,y\n1,2\n", "Parquet"),
    ],
)
def test_invalid_file_error_names_the_file_and_the_cause(
    name, content, expected_message, read_content
):
    with pytest.raises(ValueError, match=f"(?s){name}: .*{expected_message}"):
        read_content(content, name=name)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", [";", "\t"])
def test_decimal_commas_in_every_column_are_parsed(header, separator, read_content):
    numbers = pd.DataFrame(np.arange(90).reshape(30, 3) + 0.25, columns=list("abc"))
    data = read_content(format_csv(numbers, sep=separator, decimal=",", header=header))
    assert np.array_equal(np.column_stack([data.X, data.y]), numbers)


@pytest.mark.parametrize("names", [[400, 402, 404, "kind"], [0, 1, 2, 3]])
def test_numeric_header_is_detected(names, read_content, table):
    table = table.assign(colour=table.weight / 7).set_axis(names, axis=1)
    assert read_content(format_csv(table)).schema.labels == ["large", "small"]


def test_arff_integer_attribute_is_not_truncated(read_content):
    text = "@relation r\n@attribute x INTEGER\n@attribute y {a,b}\n@data\n2.7,a\n1,b\n"
    assert read_content(text, name="a.arff").X.tolist() == [[2.7], [1]]


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("directory/rows.csv", content)
    return buffer.getvalue()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": compress_zip}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_up_to_the_size_limit(suffix, read_content, table, monkeypatch):
    assert_matches_table(
        read_content(COMPRESSORS[suffix](format_csv(table).encode()), name=f"rows.{suffix}"), table
    )
    monkeypatch.setattr("optuna_nrga.io.data_file._RATIO_EXEMPT_BYTES", 10**6)
    with pytest.raises(ValueError, match="decompresses to more than"):
        read_content(COMPRESSORS[suffix](b"0,1\n" * 10**6), name=f"rows.{suffix}")


def test_file_above_the_cell_or_byte_limit_is_rejected(read_content, table, monkeypatch):
    monkeypatch.setattr("optuna_nrga.io.table.MAX_CELL_COUNT", 100)
    with pytest.raises(ValueError, match="60 x 4 cells"):
        read_content(table.to_parquet(), name="rows.parquet")
    monkeypatch.setattr("optuna_nrga.io.data_file.MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        read_content(format_csv(table))


def test_excel_and_parquet_give_the_same_data(read_content, table):
    table.to_excel(buffer := io.BytesIO(), index=False, startrow=2)
    assert_matches_table(read_content(buffer.getvalue(), name="rows.xlsx"), table)
    assert_matches_table(read_content(table.to_parquet(), name="rows.parquet"), table)


def test_format_options_override_inference(read_content, table):
    assert_matches_table(
        read_content(format_csv(table).encode("cp1252"), "--encoding", "cp1252"), table
    )
    assert_matches_table(read_content(format_csv(table, sep=":"), "--sep", ":"), table)
    years = "2019,2020,2021\n" + "1,2,3\n4,5,6\n" * 9
    assert (len(read_content(years).y), len(read_content(years, "--header").y)) == (19, 18)
    assert len(read_content("a,b\n" + "c,d\ne,f\n" * 9, "--no-header").y) == 19


def test_other_separator_inside_cells_is_text(read_content, table):
    assert read_content(format_csv(table.assign(colour=["x;y", "y;z"] * 30), sep="\t")).X.shape == (
        60,
        3,
    )
    for header in (True, False):
        assert read_content(
            format_csv(table.assign(colour=["x;y", "y;z"] * 30), header=header)
        ).X.shape == (60, 3)


@pytest.mark.parametrize("padded_index", [0, 2500])
def test_zero_padded_integers_are_categories(padded_index, read_content):
    codes = ["10001", "20002"] * 1500
    codes[padded_index] = "02134"
    data = read_content(
        format_csv(pd.DataFrame({"zip": codes, "n": [0, 5] * 1500, "y": ["a", "b"] * 1500}))
    )
    assert (data.schema.categorical, data.schema.numeric) == (["zip"], ["n"])


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y %H:%M", "%d-%b-%Y"],
)
def test_dates_become_days_since_1970(date_format, read_content):
    days = pd.date_range("1970-01-01", periods=60).strftime(date_format)
    data = read_content(format_csv(pd.DataFrame({"day": days, "y": ["a", "b"] * 30})))
    assert data.X.ravel().tolist() == list(range(60))


@pytest.mark.parametrize("booleans", [("TRUE", "FALSE"), ("True", "false")])
def test_booleans_become_zero_and_one(booleans, read_content):
    cells = [*booleans, "", booleans[0]] * 10
    X = read_content(
        format_csv(pd.DataFrame({"a": cells, "b": [*booleans] * 20, "y": ["p", "q"] * 20}))
    ).X
    np.testing.assert_array_equal(X[:4], [[1, 1], [0, 0], [np.nan, 1], [1, 0]])


def test_unpaired_quotes_in_tsv_text_do_not_merge_rows(read_content):
    lines = []
    for index in range(300):
        quote = '"' if index % 7 == 3 else ""
        lines.append(f"{'ab'[index % 2]}\t{quote}this is text number {index}\n")
    data = read_content("".join(lines), "--target", "1", name="messages")
    assert (len(data.y), data.schema.texts) == (300, ["2"])


def test_arff_comments_quotes_dates_and_sparse_rows_follow_weka(read_content):
    text = (
        "@relation\tr\n@attribute\ta\treal [0, 9] % A range.\n@attribute b{u, 'v, %w'} % 50%\n"
        "@attribute when date 'dd/MM/yyyy HH:mm'\n@attribute y {p,q}\n@data\n"
        "1 u '02/01/1970 12:00' p % Spaces separate values too.\n?,\"v, %w\",?,q,{1}\n"
        "{2 '03/01/1970 00:00', 3 q}\n{0 4, 1 'v, %w', 2 ?}\n"
    )
    data = read_content(text, name="a.arff")
    np.testing.assert_array_equal(data.X[[0, 1]], [[1, 1.5], [np.nan, np.nan], [0, 2], [4, np.nan]])
    assert (data.X[2].tolist(), data.y.tolist()) == (["u", "v, %w"] * 2, [0, 1, 1, 0])


def test_quoted_cell_can_contain_newlines_and_separators(read_content):
    texts = [f"good, number {index}\nso, it goes" for index in range(60)]
    assert (
        read_content(format_csv(pd.DataFrame({"review": texts, "y": ["a", "b"] * 30})))
        .X[0]
        .tolist()
        == texts
    )


def test_default_pandas_header_is_detected_in_a_narrow_table(read_content):
    assert len(read_content(format_csv(pd.DataFrame(np.arange(90).reshape(30, 3) / 4))).y) == 30


def test_parquet_times_durations_and_index_are_features_and_lists_are_rejected(read_content, table):
    table = table.assign(at=["08:15", "20:15"] * 30, duration=pd.to_timedelta(np.arange(60), "D"))
    content = table.assign(parts=[[1, 2]] * 60).set_index("weight").to_parquet()
    with pytest.raises(ValueError, match="'parts' holds lists"):
        read_content(content, "--target", "kind", name="a.parquet")
    data = read_content(content, "--target", "kind", "--drop", "parts", name="a.parquet")
    assert data.schema.feature_names == ["weight", "Size cm", "duration", "at", "colour"]
    assert np.diff(data.X[[2, 3]][:2], axis=0).tolist() == [[1, 0.5]]


@pytest.mark.parametrize("separators", [",.", ".,"])
def test_cell_with_both_separators_determines_the_thousands_separator(
    separators, read_content, table
):
    amounts = np.resize([2320.85, 980.1, 1234.0, -1234567.5], 60)
    translation = str.maketrans(",.", separators)
    cells = [f"{amount:,.2f}".removesuffix(".00").translate(translation) for amount in amounts]
    frame = pd.DataFrame({"amount": cells, "kind": table["kind"]})
    assert read_content(format_csv(frame)).X[:, 0].tolist() == amounts.tolist()


def test_cell_above_the_csv_field_size_limit_is_read(read_content):
    texts = [f"some words of day {index}" for index in range(59)] + ["word " * 40_000]
    assert read_content(
        format_csv(pd.DataFrame({"text": texts, "y": np.arange(60) % 2}))
    ).schema.texts == ["text"]
