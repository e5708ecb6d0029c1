"""Reading a data set's files, within limits."""

import codecs
import json
import math
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from detector.data.images import SUFFIXES
from detector.errors import DetectorError
from detector.text import clean

MIB = 2**20
MAX_LABEL_BYTES = 16 * MIB  # the XML or text of one image
MAX_YAML_BYTES = MIB
MAX_LIST_BYTES = 256 * MIB
MAX_JSON_BYTES = 2048 * MIB
EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # the decoder refuses these
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # a decimal comma, or one between thousands
# Thousands that cannot be decimals: parted by a space or an apostrophe, or followed by the other mark.
THOUSANDS = re.compile(r"\d{1,3}([\s']|[.,](?=\d{3}[.,]))\d{3}(?:(?!\1)[.,]\d+)?")

Record = dict[str, Any]


def stem(name: str) -> str:
    """A file name without the suffix of an image, XML or JSON file. Other dots are part of the name."""
    while name.lower().endswith((*SUFFIXES, ".xml", ".json")):
        name = name.rpartition(".")[0]
    return name


def written_path(text: str) -> PurePosixPath:
    """A path as an annotation file gives it: from any operating system, or within a URL."""
    if url := re.search(r"\?d=([^&]+)", text) or re.match(r"\s*https?://([^?]+)", text):
        text = unquote(url[1])  # `?d=` is how Label Studio serves local files
    return PurePosixPath(text.strip().replace("\\", "/").replace("\0", "\\0"))


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's content, unless it is longer than `limit`."""
    try:
        if (size := path.stat().st_size) > limit:
            raise DetectorError(f"{path}: its {size:,} bytes are over the limit of {limit // MIB} MiB")
        if not path.is_file():
            raise DetectorError(f"{path}: not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise DetectorError(f"{path}: {error.strerror}") from error


def read_text(path: Path, limit: int) -> str:
    """A file's text: by its byte-order mark, or else as its XML declares, as UTF-8, or as Windows-1252."""
    from bs4.dammit import EncodingDetector, UnicodeDammit

    if (content := read_bytes(path, limit)) in EMPTY:
        return ""
    # Named in full, because a statistical guess gets many short lists of names wrong.
    encodings = [EncodingDetector.find_declared_encoding(content) or "utf-8", "utf-8", "cp1252"]
    decoded = UnicodeDammit(content, user_encodings=encodings)
    if (
        decoded.unicode_markup is None
        or decoded.contains_replacement_characters
        or "\0" in decoded.unicode_markup
    ):
        raise DetectorError(f"{path}: not text in a known encoding; save it as UTF-8")
    return decoded.unicode_markup


def read_lines(path: Path, limit: int) -> list[str]:
    """A text file's lines, without stray spaces."""
    return [clean(line) for line in read_text(path, limit).splitlines()]


def read_json(path: Path, hook: Callable[[Record], Record] | None = None) -> Any:
    """A JSON file's content. Each object passes through `hook` as it is parsed."""
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES), object_hook=hook)
    except (ValueError, RecursionError) as error:
        raise DetectorError(f"{path}: cannot read the JSON: {error}") from error


def records(where: str, content: Record, key: str) -> list[Record]:
    """The list of JSON objects under a key, which may be absent."""
    items = content.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise DetectorError(f"{where}: {key!r} must be a list of objects")
    return items


def read_xml(path: Path, limit: int) -> Element:
    """An XML file's root, with every tag in lower case and out of its namespace."""
    from defusedxml import DefusedXmlException, ElementTree

    try:
        root: Element = ElementTree.fromstring(read_text(path, limit).lstrip())
    except DefusedXmlException as error:
        reason = "it declares entities, which can expand without bound"
        raise DetectorError(f"{path}: cannot read the XML: {reason}") from error
    except (ElementTree.ParseError, ValueError) as error:
        raise DetectorError(f"{path}: cannot read the XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def head(path: Path) -> bytes:
    """A file's start, in which to look for ASCII words. UTF-16's zero bytes are taken out."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(2**16).replace(b"\0", b"")


def number(value: object) -> float:
    """A finite number from a number or its text, else NaN."""
    try:
        result = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return math.nan
    return result if math.isfinite(result) else math.nan


def coordinate(where: str, field: str, value: object) -> float:
    """The number in a field that must have one. It may have a decimal comma."""
    if isinstance(value, str):
        if GROUPED.fullmatch(text := value.strip()):
            readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
            raise DetectorError(
                f"{where} has {text} in {field}, which could be {readings}; write one of those"
            )
        if match := THOUSANDS.fullmatch(text):
            text = text.replace(match[1], "")
        result = number(text.replace(",", ".").replace("−", "-"))
    else:
        result = number(value)
    if math.isnan(result):
        raise DetectorError(f"{where} needs a number in {field}, got {value!r:.40}")
    return result


def flag(value: object) -> bool | None:
    """A yes-or-no field, in which nothing means no. None if it is neither."""
    text = "" if value is None else str(value).strip().lower()
    if text in ("", "false", "no", "unspecified") or number(text) == 0:
        return False
    return True if text in ("true", "yes") or number(text) == 1 else None
