"""Reads the names of a model's classes, and a WordPiece vocabulary. Each is a list of names in the order of indices."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jax2tflite.schemas.problem import InvalidClassNames, InvalidTokenizer, LimitExceeded, Refusal, concerning, listed

_MOST_BYTES = 32 << 20
_NAME_COLUMNS = ("display_name", "class_name", "label_name", "category_name", "name", "label", "class", "category")
_INDEX_COLUMNS = ("index", "idx", "id", "class_id", "class_index", "label_id", "")
_SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[UNK]")
_LOWERCASE = "MediaPipe lowercases all text, so it would give the model other tokens. Use an uncased model"


def read_class_names(path: Path, count: int, output: str) -> list[str]:
    """The names of the `count` classes that `output` scores."""

    def parse(text: str) -> list[str]:
        if _is_json(text):
            names = _from_json(found.get("id2label", found) if isinstance(found := json.loads(text), dict) else found)
        else:
            names = _from_rows([x for x in text.split("\n") if not re.fullmatch(r"[\s,;]*|sep=.", x)], count)
        if len(names := [" ".join(name.split()) for name in names]) != count:
            span = f", from {names[0][:40]!r} to {names[-1][:40]!r}" if names else ""
            raise ValueError(
                f"it has {len(names)} names{span}, and {output} has {count} classes. Give one name for each, in order"
            )
        return names

    return _read(path, "The file of class names", InvalidClassNames, parse)


def read_vocabulary(path: Path) -> list[str]:
    def parse(text: str) -> list[str]:
        tokens = _from_json(_word_pieces(json.loads(text))) if _is_json(text) else text.rstrip(" \t\n").split("\n")
        tokens = [token.strip(" \t") for token in tokens]
        if missing := [token for token in _SPECIAL_TOKENS if token not in tokens]:
            raise ValueError(
                f"it lacks {listed(missing)}. Give a BERT-style WordPiece vocabulary, a token on each line"
            )
        if cased := next((token for token in tokens if re.fullmatch("[A-Z][a-z]+", token)), None):
            raise ValueError(f"it has capitals, as in {cased!r}. {_LOWERCASE}")
        return tokens

    return _read(path, "The vocabulary", InvalidTokenizer, parse)


def _read(path: Path, what: str, refusal: type[Refusal], parse: Callable[[str], list[str]]) -> list[str]:
    """`parse` raises a `ValueError` that gives the cause and the remedy."""
    with concerning(path, what):
        if path.stat().st_size > _MOST_BYTES:
            raise LimitExceeded(f"{what} has over {_MOST_BYTES} bytes, which no list of names has.")
        if re.search("[\0\ud800-\udfff]", text := path.read_text("utf-8-sig", "surrogateescape")):
            raise refusal(f"{what} is not text in UTF-8. Save it as that.")
        try:
            names = parse(text)
            if unfit := [i for i, name in enumerate(names) if not re.fullmatch("[^\n\r\ud800-\udfff]+", name)]:
                raise ValueError(f"entry {unfit[0] + 1} is empty, or is not one line of text. Correct or remove it")
        except (json.JSONDecodeError, RecursionError) as error:
            raise refusal(f"{what} is not valid JSON: {error}.") from None
        except (ValueError, csv.Error) as error:
            raise refusal(f"{what} cannot be used: {error}.") from None
    return names


def _is_json(text: str) -> bool:
    """A list of names may begin with a bracket too, as in `[PAD]`."""
    return bool(re.match(r"""\s*(\{\s*["'}\d]|\[\s*["'\[\]{])""", text))


def _word_pieces(found: Any) -> Any:
    """The vocabulary in a tokenizer.json. Any other JSON is the vocabulary itself."""
    match found:
        case {"model": {"type": str(kind)}} if kind != "WordPiece":
            raise ValueError(f"it is a {kind} tokenizer's, and only WordPiece is supported")
        case {"model": {"continuing_subword_prefix": str(prefix)}} if prefix != "##":
            raise ValueError(f"its word pieces begin with {prefix!r}, and MediaPipe's with '##'")
        case {"model": {"vocab": vocabulary}}:
            return vocabulary
    return found


def _from_json(found: Any) -> list[str]:
    """A list of names, or a mapping from indices to names, or from names to indices."""
    if isinstance(found, list) and all(isinstance(name, str) for name in found):
        return found
    if isinstance(found, dict) and all(type(index) is int for index in found.values()):
        return _in_order((index, name) for name, index in found.items())
    if isinstance(found, dict) and all(map(str.isdecimal, found)):
        # Keras's imagenet_class_index.json has an ID before each name.
        return _from_json([x[-1] if isinstance(x, list) and x else x for x in _in_order(found.items())])
    raise ValueError("it is JSON, but no list of names, and no mapping between names and indices, such as `id2label`")


def _from_rows(lines: list[str], count: int) -> list[str]:
    """A table with a header, or rows of an index and a name, or else a name on each line. Names may have commas."""
    for delimiter in ",;\t" if lines else "":
        table = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in table]
        header = [re.sub(r"[ -]", "_", cell.lower()) for cell in rows[0]]
        titles = [title for name in _NAME_COLUMNS for title in (name, f"{name}s", f"{name}es") if title in header]
        if titles and (header[1:] or len(lines) == count + 1):
            if not header[1:]:
                lines = lines[1:]
                break
            if uneven := [row for row in rows if len(row) != len(header)]:
                raise ValueError(f"the row {delimiter.join(uneven[0])!r} does not have its header's columns")
            columns = {title: [row[i] for row in rows[1:]] for i, title in enumerate(header)}
            numbers = [x for x in (*_INDEX_COLUMNS, *titles) if x in header and all(map(str.isdecimal, columns[x]))]
            names = columns[next((title for title in titles if title not in numbers), titles[0])]
            return _in_order(zip(columns[numbers[0]], names)) if numbers else names
        if len(rows) == 1 and len(rows[0]) == count > 1:
            return rows[0]
    numbered = [found for line in lines if (found := re.fullmatch(r'\s*"?(\d+)"?\s*(?:[,;\t]|:\s)(.+)', line))]
    names = _in_order((found[1], found[2]) for found in numbered) if len(numbered) == len(lines) else lines
    return [found[1].replace('""', '"') if (found := re.fullmatch(r'\s*"(.*)"\s*', x)) else x for x in names]


def _in_order(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Sorts names by their indices."""
    numbered = sorted(((int(index), name) for index, name in pairs), key=lambda pair: pair[0])
    for position, (index, _) in enumerate(numbered):
        if index != position:
            raise ValueError(f"it has the index {index} where {position} belongs. Number the names from 0, once each")
    return [name for _, name in numbered]
