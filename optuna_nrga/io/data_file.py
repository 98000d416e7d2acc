"""Decompresses and decodes a data file within the size limits, and dispatches on its format."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from optuna_nrga._utils import import_extra
from optuna_nrga.io.arff import read_arff
from optuna_nrga.io.delimited.dialect import ExpectedFormat, infer_separator, unquote_lines
from optuna_nrga.io.delimited.header import HeaderDetector
from optuna_nrga.io.delimited.reader import read_delimited
from optuna_nrga.io.delimited.rows import disable_field_size_limit
from optuna_nrga.io.table import Column, SparseData, Table, check_cell_count

MAX_FILE_BYTES = 4 * 2**30
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 2**28  # Up to this decompressed size, any compression ratio is accepted.
_DECOMPRESSION_CHUNK_BYTES = 2**24
_DECOMPRESSION_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
_ENCODING_BY_BOM = {  # UTF-32 is first, because its little-endian BOM starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LIBSVM_LINE_PATTERN = re.compile(rb"(?m)^[-+.\d][-+.,\w]*[ \t]+(qid|\d+):[-+.\w]+([ \t]|\r?$)")
_LIBSVM_SAMPLE_BYTES = 2**16


class Dialect(NamedTuple):
    """The format options that the user specifies. A field that is `None` is inferred."""

    separator: str | None = None
    has_header: bool | None = None
    encoding: str | None = None


@disable_field_size_limit()
def read_data_file(
    path: Path,
    dialect: Dialect,
    header_detector: HeaderDetector,
    label_columns: Collection[str],
    allow_whitespace: bool = True,
    expected_format: ExpectedFormat | None = None,
) -> Table | SparseData:
    """Read a delimited, Excel, Parquet, ARFF or LIBSVM file.

    Args:
        header_detector: Used if `dialect.has_header` is `None`.
        label_columns: The names or numbers of the columns whose original text will be needed.
            Listing them avoids a second pass over the file.
        allow_whitespace: Whether whitespace can be inferred as the separator.
        expected_format: The format of the training file, if this file should resemble it.
    """
    max_decompressed_bytes = _compute_decompression_limit(path)
    suffix = path.suffix.lower()
    separator = dialect.separator
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path)
    if suffix in (".xlsx", ".xlsm", ".xls"):
        text = _convert_workbook_to_csv(path, max_decompressed_bytes)
        extensions = {"csv"}
        separator = ","
    else:
        content, file_name = _read_decompressed(path, max_decompressed_bytes)
        text = _convert_to_utf8(content, dialect.encoding)
        extensions = set(file_name.lower().split(".")[1:])
    if not text or text.isspace():
        raise ValueError("The file is empty.")
    if "arff" in extensions:
        return read_arff(text.decode())
    is_delimited = bool(separator or extensions & {"csv", "tsv"})
    if not is_delimited and _LIBSVM_LINE_PATTERN.search(text[:_LIBSVM_SAMPLE_BYTES]):
        return _read_libsvm(text)

    def has_header(rows: Sequence[Sequence[str]]) -> bool:
        return header_detector(rows) if dialect.has_header is None else dialect.has_header

    # If the training file has two columns, a file without the target has only one.
    may_be_single_column = expected_format is not None and expected_format.column_count == 2
    text = unquote_lines(text, separator, has_header if may_be_single_column else None)
    separator = separator or infer_separator(text, allow_whitespace, expected_format)
    return read_delimited(text, separator, has_header, label_columns)


def _compute_decompression_limit(path: Path) -> int:
    """Return the maximum decompressed size in bytes. Raise ValueError if the file is too large."""
    file_bytes = path.stat().st_size
    if file_bytes > MAX_FILE_BYTES:
        raise ValueError(f"The file has {file_bytes:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
    if not file_bytes:  # A pipe has no size.
        return MAX_FILE_BYTES
    return min(max(_MAX_COMPRESSION_RATIO * file_bytes, _RATIO_EXEMPT_BYTES), MAX_FILE_BYTES)


def _check_decompressed_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise ValueError(
            f"The file decompresses to more than {max_bytes:,} bytes. The limits are "
            f"{MAX_FILE_BYTES:,} bytes, and {_MAX_COMPRESSION_RATIO} times the compressed size."
        )


def _open_zip_member(path: Path) -> IO[bytes]:
    """Open the only file in a ZIP archive."""
    with zipfile.ZipFile(path) as archive:
        names = [
            name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
        ]
        if len(names) != 1:
            raise ValueError(
                f"The archive contains {len(names)} files, not 1. Extract the file to read."
            )
        return archive.open(names[0])


_OPENER_BY_SUFFIX: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def _read_decompressed(path: Path, max_bytes: int) -> tuple[bytes, str]:
    """Return the content and the name of the file, or of the member if it is a ZIP archive."""
    opener = _OPENER_BY_SUFFIX.get(path.suffix.lower())
    if opener is None:
        return path.read_bytes(), path.name
    try:
        with opener(path) as file:
            chunks = []
            while chunk := file.read(_DECOMPRESSION_CHUNK_BYTES):
                chunks.append(chunk)
                _check_decompressed_size(sum(map(len, chunks)), max_bytes)
            file_name = file.name if opener is _open_zip_member else path.name
            return b"".join(chunks), file_name
    except _DECOMPRESSION_ERRORS as error:
        raise ValueError(f"The file is not a valid {path.suffix} file: {error}") from None


def _convert_to_utf8(content: bytes, encoding: str | None) -> bytes:
    """Return `content` as UTF-8 with LF line endings. A byte-order mark overrides `encoding`."""
    for bom, bom_encoding in _ENCODING_BY_BOM.items():
        if content.startswith(bom):
            encoding = bom_encoding
            break
    problem = f"The file is not {encoding or 'UTF-8'} text"
    hint = "Specify its encoding with --encoding, such as cp1252 or utf-16-le."
    text = content
    if encoding or not content.isascii():
        try:
            text = content.decode(encoding or "utf-8").encode()
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"{problem}: {error}. {hint}") from None
    if b"\0" in text:
        raise ValueError(f"{problem}: it contains NUL bytes. {hint}")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _read_parquet(path: Path) -> Table:
    metadata = import_extra("pyarrow.parquet", "files").read_metadata(path)
    check_cell_count(metadata.num_rows, metadata.num_columns)
    return Table.from_frame(pd.read_parquet(path))


def _convert_workbook_to_csv(path: Path, max_decompressed_bytes: int) -> bytes:
    """Return the first sheet as CSV, so that the detection of headers and titles applies to it."""
    import_extra("python_calamine", "files")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                byte_count = sum(member.file_size for member in archive.infolist())
                _check_decompressed_size(byte_count, max_decompressed_bytes)
        sheet = pd.read_excel(path, header=None, dtype=object, na_filter=False, engine="calamine")
    except Exception as error:  # calamine's errors have no more specific common base class.
        raise ValueError(f"The file cannot be read as an Excel workbook: {error}") from None
    return str(sheet.to_csv(index=False, header=False, lineterminator="\n")).encode()


def _read_libsvm(text: bytes) -> SparseData:
    try:
        X, y = load_svmlight_file(io.BytesIO(text), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The file is not in LIBSVM format: {error}") from None
    row_numbers = 1 + np.arange(len(y))
    # In a precomputed kernel, index 0 holds the row number, and there is an index for each row.
    index_0_values = X.data[X.indices == 0]
    if 2 < len(y) < X.shape[1] and np.array_equal(np.sort(index_0_values), row_numbers):
        raise ValueError(
            "The file is in LIBSVM's precomputed kernel format, with row numbers at index 0. Pass "
            "the features instead, or search SVC(kernel='precomputed') from Python."
        )
    return SparseData(X, Column("label", row_numbers, values=y, cells=y))
