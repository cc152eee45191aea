"""Reads a jax2tflite.toml. It opens no other file, so the project may be in a folder or in a model registry."""

import bisect
import contextlib
import difflib
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from jax2tflite.files.roles import ORBAX_METADATA, P, is_macos_metadata, role_of
from jax2tflite.files.tasks import option_text
from jax2tflite.schemas import text
from jax2tflite.schemas.declarations import FORMATS
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, InvalidWeights, Refusal, listed
from jax2tflite.schemas.project import PROJECT_FILE, Key, ModelTable, ProjectTable, Table, Variant
from jax2tflite.schemas.task import METADATA_PARTS

MOST_BYTES = 1 << 17
_PARTS = {"artifacts": "artifact", **{x: x for x in ("samples", "weights", "tokenizer", *METADATA_PARTS, "baseline")}}
_EXPECTED = {
    "models": "A project needs at least one table such as [models.NAME].",
    "variants": "Each variant is a table such as [models.NAME.variants.android].",
    "baseline": "It takes one path, in quotes.",
    "output": "It takes one path, in quotes.",
    **dict.fromkeys(_PARTS.keys() - {"baseline"}, "It takes a path in quotes, or a list of paths."),
}


class Project:
    """Raises `InvalidOption` with a line for each mistake, which names its key and its line in the file."""

    def __init__(self, content: bytes, filename: str = PROJECT_FILE) -> None:
        if len(content) > MOST_BYTES:
            raise InvalidOption(f"{filename} is over the limit of {MOST_BYTES:,} bytes. Split the project.")
        source = text.checked(content.decode(errors="surrogateescape"), filename)
        self._filename, self._lines = filename, source.split("\n")
        self._mistakes: list[tuple[Key, str]] = []
        self._used: set[Key] = set()
        self._unused: dict[Key, str] = {}
        try:
            self.variants = list(self._variants(ProjectTable.model_validate(tomllib.loads(source))))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidOption(self._syntax_error(str(error))) from None
        except ValidationError as error:
            self._mistakes += map(_shape_mistake, error.errors())
        else:
            self._mistakes += [(key, why) for key, why in self._unused.items() if key not in self._used]
        if self._mistakes:
            raise InvalidOption(listed([self.at(*each) for each in list(dict.fromkeys(self._mistakes))[:20]], "\n"))

    def at(self, key: Key, message: str) -> str:
        """The message, after the place of the key."""
        return f"{self._filename}:{self._line_of(key)}: {'.'.join(key)}: {message}"

    @contextlib.contextmanager
    def blaming(self, key: Key | None) -> Iterator[None]:
        """Puts the key and its line before a refusal. A path from the command line has no key."""
        try:
            yield
        except (Refusal, OSError) as error:
            kind = type(error) if isinstance(error, Refusal) else InvalidOption
            raise kind(self.at(key, str(error)) if key else str(error)) from None

    def _variants(self, project: ProjectTable) -> Iterator[Variant]:
        stems: dict[str, str] = {}
        top = self._settings((), project)
        for name, model in project.models.items():
            shared = top | self._settings(key := ("models", name), model)
            tables: dict[str, tuple[Key, Table]]
            tables = {f"{name}/{x}": ((*key, "variants", x), table) for x, table in model.variants.items()}
            for label, (place, table) in (tables or {name: (key, Table())}).items():
                variant = self._variant(label, place, shared | self._settings(place, table))
                if (other := stems.setdefault(variant.stem.casefold(), label)) != label:
                    self._mistakes.append((place, f"Its files would have the names of those of {other}. Rename one."))
                yield variant

    def _settings(self, place: Key, table: Table) -> dict[str, tuple[Key, Any]]:
        """The table's own valid keys, each with its place and its value."""
        found = {}
        for name, value in table.model_dump(exclude_unset=True, exclude={"models", "variants"}).items():
            if name in type(table).model_fields or name in Options.model_fields:
                found[name] = ((*place, name), value)
            else:
                self._mistakes.append(((*place, name), _unknown(name, table)))
        return found

    def _variant(self, name: str, place: Key, settings: Mapping[str, tuple[Key, Any]]) -> Variant:
        keys = {_PARTS.get(x, x): key for x, (key, _) in settings.items()}
        values = {x: value for x, (_, value) in settings.items()}
        files = {_PARTS[x]: [value] if x == "baseline" else value for x, value in values.items() if x in _PARTS}
        if "artifact" not in files:
            self._mistakes.append((place[:2], 'It needs `artifacts`, such as artifacts = "model.jaxexport".'))
        recipe = values.get("quantize_recipe")
        recipe_file = recipe if isinstance(recipe, str) and not recipe.lstrip().startswith("{") else None
        given = {x: option_text(x, value) for x, value in values.items() if x in Options.model_fields}
        given = {x: value for x, value in given.items() if value is not None}
        options = self._applicable(given | ({"quantize_recipe": "{}"} if recipe_file else {}), keys, place)
        if recipe_file and not options.pop("quantize_recipe", None):
            recipe_file = None
        output = values.get("output")
        extension = FORMATS.get(str(options.get("format")), FORMATS["tflite"]).extension
        filename = PurePosixPath(output).name if output else name.replace("/", "-") + extension
        variant = Variant(name, filename, output, files, recipe_file, options, keys, place)
        if "baseline" in files and keys["baseline"][:-1] != place and not variant.takes_baseline:
            del files["baseline"]  # It is for the other variants.
        return variant

    def _applicable(self, given: dict[str, Any], keys: Mapping[str, Key], place: Key) -> dict[str, Any]:
        """Validates the options. An inherited option is left out where it has no effect, if some variant uses it."""
        for name, need in Options.inapplicable_with(given).items():
            if name in given and keys[name][:-1] != place:
                self._unused[keys[name]] = f"It has no effect without {need}, which no variant has."
                del given[name]
        self._used.update(keys[name] for name in given)
        for option, message in Options.mistakes(given):
            named = [option] if option else [x for x in re.findall(r"\w+", message) if x in given]
            self._mistakes.append((keys[named[0]] if named else place, message))
        return given

    def _line_of(self, key: Key) -> int:
        """tomllib records no positions, so this finds the shortest start of the file that has the key."""

        def start(count: int) -> tuple[int, Any]:
            """The longest start of up to `count` lines that parses, since a value may span several."""
            while True:
                with contextlib.suppress(tomllib.TOMLDecodeError):
                    return count, tomllib.loads("\n".join([*self._lines[:count], ""]))
                count -= 1

        def depth(count: int) -> int:
            table, found = start(count)[1], 0
            while found < len(key) and isinstance(table, dict) and key[found] in table:
                table, found = table[key[found]], found + 1
            return found

        counts = range(len(self._lines) + 1)
        end = bisect.bisect_left(counts, depth(counts[-1]), key=depth)
        return start(max(end - 1, 0))[0] + 1

    def _syntax_error(self, reason: str) -> str:
        found = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", reason)
        reason, line = (
            (found[1], int(found[2])) if found else (reason, len("\n".join(self._lines).rstrip().split("\n")))
        )
        return f"{self._filename}:{line}: This is not valid TOML ({reason}): {self._lines[line - 1].strip()[:80]}"


def refuse_stray_checkpoint(beside: Iterable[P], is_folder: Callable[[P], bool], exists: Callable[[P], bool]) -> None:
    """For a variant without `weights`, which would pass with its weights as inputs.

    `beside` are the paths beside its artifacts that the project file does not name.
    """

    def is_checkpoint(path: P) -> bool:
        return exists(path / ORBAX_METADATA) if is_folder(path) else role_of(path, list) in ("weights", "unsupported")

    if stray := [
        path.name for path in beside if not is_macos_metadata(PurePosixPath(path.name)) and is_checkpoint(path)
    ]:
        raise InvalidWeights(
            f"It has no `weights`, and these files beside its artifact may be them: {listed(stray)}. "
            "Name its checkpoint, or write weights = [] if it takes none."
        )


def _unknown(name: str, table: Table) -> str:
    if name in ModelTable.model_fields or name in ProjectTable.model_fields:
        return "It does not belong in this table. The tables are [models.NAME] and [models.NAME.variants.NAME]."
    own = list(type(table).model_fields)
    if close := difflib.get_close_matches(name, [*own, *Options.model_fields], 1):
        return f"There is no such key. Did you mean `{close[0]}`?"
    return f"There is no such key. This table takes {', '.join(own)} and the options of a conversion."


def _shape_mistake(error: Any) -> tuple[Key, str]:
    key = tuple(x for x in error["loc"] if isinstance(x, str))
    if key[-1] == "[key]":
        return key[:-1], "A name becomes a file's name, so it takes only letters, digits, `_`, `-` and `.`."
    return key, _EXPECTED[key[-1]] if len(key) % 2 else f"It must be a table, such as [{'.'.join(key[:-1])}.NAME]."
