"""Reading a data set's files, within limits, and the values in them."""

import codecs
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import yaml

from detector.errors import DetectorError
from detector.text import clean

MIB = 2**20
MAX_LABEL_BYTES = 16 * MIB  # the XML or text of one image
MAX_YAML_BYTES = MIB  # and of a class list
MAX_LIST_BYTES = 256 * MIB
MAX_JSON_BYTES = 2048 * MIB
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # its mark could part decimals or thousands
# Thousands that cannot be decimals: parted by a space or an apostrophe, or followed by the other mark.
THOUSANDS = re.compile(r"[-+]?\d{1,3}([\s'\u2019]|[.,](?=\d{3}[.,]))\d{3}(?:(?!\1)[.,]\d+)?")

Record = dict[str, Any]
# The encoding of files that declare none, or a function that decodes every file.
Encoding = str | Callable[[bytes], str]


def written_path(text: str) -> Path:
    """A path as an annotation file gives it: from any operating system, or within a URL."""
    if url := re.search(r"\?d=([^&]+)", text) or re.match(r"\s*https?://([^?]+)", text):
        text = unquote(url[1])  # `?d=` is how Label Studio serves local files
    return Path(text.strip().replace("\\", "/").replace("\0", "\\0"))


def read_text(path: Path, encoding: Encoding, limit: int) -> str:
    """A file's text, in the encoding of its byte-order mark or XML declaration, or else in `encoding`."""
    from bs4.dammit import EncodingDetector

    try:
        if (size := path.stat().st_size) > limit:
            raise DetectorError(f"{path}: its {size:,} bytes are over the limit of {limit // MIB} MiB")
        if not path.is_file():
            raise DetectorError(f"{path}: not a regular file")
        content = path.read_bytes()
    except OSError as error:
        raise DetectorError(f"{path}: {error.strerror}") from error
    if content in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # too short for the library to know its mark
        return ""
    if callable(encoding):
        return encoding(content)
    content, marked = EncodingDetector.strip_byte_order_mark(content)
    declared = marked or EncodingDetector.find_declared_encoding(content)
    with suppress(UnicodeError, LookupError):
        if "\0" not in (text := content.decode(declared or encoding)):  # UTF-16 with no mark has zeros
            return text
    if declared:
        raise DetectorError(
            f"{path}: declares {declared}, but cannot be read as that; save it so, or remove the declaration "
            "and name its encoding with --encoding"
        )
    raise DetectorError(
        f"{path}: not {encoding} text; name its encoding with --encoding, such as cp1252, cp1251, gbk or "
        "shift_jis, or save it as UTF-8"
    )


def read_lines(path: Path, encoding: Encoding, limit: int = MAX_LABEL_BYTES) -> list[str]:
    """A text file's lines, without stray spaces."""
    return [clean(line) for line in read_text(path, encoding, limit).splitlines()]


def read_json(path: Path, encoding: Encoding, hook: Callable[[Record], Record] | None = None) -> Any:
    """A JSON file's content. Each object passes through `hook` as it is parsed."""
    with _parsing(path, "JSON"):
        return json.loads(read_text(path, encoding, MAX_JSON_BYTES), object_hook=hook)


def read_yaml(path: Path, encoding: Encoding) -> Any:
    """A YAML file's content. Every value stays text, so that `no` and `007` are names and no tag runs."""
    with _parsing(path, "YAML"):
        return yaml.load(read_text(path, encoding, MAX_YAML_BYTES), yaml.BaseLoader)


def read_xml(path: Path, encoding: Encoding, limit: int = MAX_LABEL_BYTES) -> Element:
    """An XML file's root, with every tag in lower case and out of its namespace."""
    from defusedxml import DefusedXmlException, ElementTree

    with _parsing(path, "XML"):
        try:
            root: Element = ElementTree.fromstring(read_text(path, encoding, limit).lstrip())
        except DefusedXmlException as error:
            raise ValueError("it declares entities, which can expand without bound") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


@contextmanager
def _parsing(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, SyntaxError, RecursionError, yaml.YAMLError) as error:
        raise DetectorError(f"{path}: cannot read the {kind}: {error}") from error


def head(path: Path) -> str:
    """The ASCII of a file's start, by which its format is known before its encoding is."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"")  # the zeros of UTF-16
    return start.decode("ascii", "replace").lstrip("\ufffd")  # what a byte-order mark becomes


def records(where: str | Path, content: Record, key: str) -> list[Record]:
    """The list of JSON objects under a key, which may be absent."""
    items = content.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise DetectorError(f"{where}: {key!r} must be a list of objects")
    return items


def number(value: object, thousands: Set[str] = frozenset()) -> float:
    """A finite number from a number or its text, else NaN. In `1,250` a mark of `thousands` is no decimal."""
    if isinstance(value, str) and (thousands or not value.replace(".", "", 1).isdecimal()):  # most are plain
        value = value.strip().replace("−", "-")
        grouped = not thousands.isdisjoint(value) and AMBIGUOUS.fullmatch(value)
        if match := grouped or THOUSANDS.fullmatch(value):
            value = value.replace(match[1], "")
        value = value.replace(",", ".")
    try:
        result = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return math.nan
    return result if math.isfinite(result) else math.nan


def coordinate(
    where: str, field: str, value: object, decimal: Set[str] = {"."}, thousands: Set[str] = frozenset()
) -> float:
    """The number in a field that must have one. `1,250` needs its mark to be known as one or the other."""
    match = isinstance(value, str) and AMBIGUOUS.fullmatch(value.strip())
    if match and match[1] not in decimal ^ thousands:
        readings = " or ".join(match[0].replace(match[1], mark) for mark in (".", ""))
        raise DetectorError(
            f"{where} has {match[0]} in {field}, which could be {readings}; write one of those"
        )
    if math.isnan(result := number(value, thousands)):
        raise DetectorError(f"{where} needs a number in {field}, got {value!r:.40}")
    return result


def flag(where: str, field: str, value: object) -> bool:
    """A yes-or-no field, in which nothing means no. So does -1, which Open Images writes for unknown."""
    text = "" if value is None else str(value).strip().lower()
    if text in ("true", "yes", "y") or number(text) == 1:
        return True
    if text in ("false", "no", "n", "unspecified", "__undefined__", *NO_VALUE) or number(text) in (0, -1):
        return False
    raise DetectorError(f"{where} needs 0 or 1 in {field}, got {value!r:.40}")


def class_name(where: str, field: str, value: object) -> str:
    """The name in a field that must have one."""
    if value is None or not (name := clean(str(value))):
        raise DetectorError(f"{where} has no {field}")
    return sys.intern(name)
