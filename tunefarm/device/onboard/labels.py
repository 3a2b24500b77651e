"""Names for a model's classes, from the files in which training tools keep them."""

import csv
import io
import json
import os
import re
from typing import Any, Dict, List, Sequence, Tuple, Type

from .detect_options import DetectError

_MAX_BYTES = 1 << 22

_COCO = (
    "person,bicycle,car,motorbike,aeroplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,sofa,"
    "pottedplant,bed,diningtable,toilet,tvmonitor,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_NUMBERED = re.compile(r"([0-9]{1,9}) *[:,;\t] *([^\s'\"].*)")
_LOOSELY_NUMBERED = re.compile(r"([0-9]{1,9}) +\S.*")
_SETTING = re.compile(r"(path|train|val|valid|test|nc|classes|names|labels|backup)\s*[:=](\s|$|\S*/)")
_OTHER_SYNTAX = re.compile(
    r"[\w.]+\s*=\s*\S.*|\w+\s*\{.*|.*</\w+>|<\?xml.*|#\s+\w.*|[0-9]+\s*[:,;\t]\s*['\"].*|'.*',|\".*\","
)
"""An assignment, a TensorFlow label map, XML, a comment, or a piece of a program's list."""
_TABLE_SUFFIXES = (".csv", ".tsv")
_NUMBER_COLUMN = re.compile(r"(?i)\s*((class|label|category)[ _]?)?(id|index)\s*")
_NAME_COLUMN = re.compile(r"(?i)\s*((class|label|category|display)[ _]?)?name\s*")
_REMEDY = "Give a file with a name a line, a YAML file with `names`, or a JSON list."


class _NotNames(Exception):
    """With what is wrong, as the rest of a sentence that begins with the file."""


def read_labels(names: str, classes: int = 0) -> List[str]:
    """`names` is `coco`, or a file in a form that docs/detect.md lists. With `classes` 0, any number will do."""
    try:
        labels = _COCO.split(",") if names == "coco" else _read(names)
    except _NotNames as error:
        raise DetectError(f"{names} {error}. {_REMEDY}") from None
    except RecursionError:
        raise DetectError(f"{names} is nested too deeply. {_REMEDY}") from None
    if not labels:
        raise DetectError(f"{names} holds no names. {_REMEDY}")
    if classes not in (0, len(labels)):
        raise DetectError(f"{names} has {len(labels)} names, but the model has {classes} classes. Give one for each.")
    return labels


def text_of(path: str, refusal: Type[Exception], most: int = -1) -> str:
    """A UTF-8 file's text, up to `most` characters if that is given. Any other file raises `refusal`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(most)
    except OSError as error:
        raise refusal(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise refusal(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise refusal(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _text(path: str) -> str:
    text = text_of(path, DetectError, _MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise DetectError(f"{path} is too large for a list of names; the limit is {_MAX_BYTES:,} characters.")
    return text


def _read(path: str) -> List[str]:
    """The form is told by the suffix or by the text, since such files get renamed and piped."""
    text = _text(path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".json" or re.match(r'\s*(\[\s*(\{\s*)?|\{\s*)"[^"\n]*"', text):
        return _of_document(_json(text))
    if suffix in (".yaml", ".yml") or re.search(r"(?m)^names\s*:|\A\s*(- +\S|\{\s*[0-9]+: |\[\s*'[^\n])", text):
        return _of_document(_yaml(path, text))
    if re.search(r"(?m)^[ \t]*classes[ \t]*=[ \t]*[0-9]+[ \t]*$", text):
        return _of_darknet_data(path, text)
    return _of_table(text) if suffix in _TABLE_SUFFIXES else _of_lines(text)


def _of_table(text: str) -> List[str]:
    """One column of names; or two, of numbers and names, with or without a header."""
    separator = next((each for each in "\t;" if all(each in line for line in text.strip().split("\n"))), ",")
    try:
        table = list(csv.reader(io.StringIO(text), delimiter=separator, strict=True))
    except csv.Error as error:
        raise _NotNames(f"is not a valid table: {error}") from None
    table = _without_other_columns(table)
    filled = ([cell.strip() for cell in row if cell.strip()] for row in table)
    rows = [row for row in filled if row]
    if not rows or all(len(row) <= 1 for row in table):
        return [name for (name,) in rows]
    body = rows if any(map(_is_number, rows[0])) else rows[1:]
    if body and all(len(row) == 2 for row in rows):
        for pairs in (body, [row[::-1] for row in body]):
            if all(_is_number(number) for number, _ in pairs):
                return _by_number(pairs)
    raise _NotNames("is a table, but not of one column of names, nor of two with a number and a name in each row")


def _without_other_columns(table: List[List[str]]) -> List[List[str]]:
    """Where a header says which column has the numbers and which the names. What is above that header goes too."""
    for start, row in enumerate(table):
        numbers = [index for index, cell in enumerate(row) if _NUMBER_COLUMN.fullmatch(cell)]
        names = [index for index, cell in enumerate(row) if _NAME_COLUMN.fullmatch(cell)]
        if len(numbers) == len(names) == 1:
            return [[cell for index, cell in enumerate(each) if index in numbers + names] for each in table[start:]]
    return table


def _of_lines(text: str) -> List[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    numbered = [found.groups() for found in map(_NUMBERED.fullmatch, lines) if found]
    if len(numbered) == len(lines):
        return _by_number(numbered)
    for line in lines:
        if _SETTING.match(line) or _OTHER_SYNTAX.fullmatch(line):
            raise _NotNames(f"has the line {line[:60]!r}, which is not a class's name")
    if len(numbered) > 1 and len(numbered) == len(lines) - 1:
        raise _NotNames("has a number before the name on every line but one")
    # In "2 fingers" the number may be part of the name, so it stays there.
    numbers = [int(found.group(1)) for found in map(_LOOSELY_NUMBERED.fullmatch, lines) if found]
    if numbers != sorted(numbers) == list(range(len(lines))):
        raise _NotNames("begins each line with a number, out of order, which may be its class or a part of its name")
    return lines


def _of_darknet_data(path: str, text: str) -> List[str]:
    settings = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text))
    if not settings.get("names"):
        raise _NotNames("has Darknet's settings, but no `names =`")
    # The path starts where Darknet is run, which is often the folder above that of the settings.
    folder = os.path.dirname(os.path.abspath(path))
    named = settings["names"].replace("\\", "/")
    places = [os.path.join(start, named) for start in (os.curdir, folder, os.path.dirname(folder))]
    texts = {_text(place) for place in places if os.path.isfile(place)}
    if len(texts) != 1:
        problem = "is a different file from different folders" if texts else "is not found"
        raise DetectError(f"{path} takes its names from {named}, which {problem}. Give that file itself to --names.")
    return _counted(_of_lines(texts.pop()), "classes", settings.get("classes"))


def _unique(pairs: Sequence[Tuple[Any, Any]]) -> Dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if str(key) in mapping:
            raise _NotNames(f"has the key {key!r} twice")
        mapping[str(key)] = value
    return mapping


def _json(text: str) -> Any:
    """Numbers stay text, as they are written."""
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str)
    except ValueError as error:
        raise _NotNames(f"is not valid JSON: {error}") from None


def _yaml(path: str, text: str) -> Any:
    """Every value stays text, so that the classes `no` and `007` keep their names. Nothing is evaluated."""
    try:
        import yaml
    except ImportError:
        raise DetectError(
            f"{path} is YAML, and this Python has no PyYAML. Install it with `sudo apt install python3-yaml`, "
            "or give the file to `tunefarm export --names` on the host."
        ) from None

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise _NotNames(f"is not valid YAML: {' '.join(str(error).split())}") from None


def _of_document(document: Any) -> List[str]:
    """Ultralytics has `names`, Hugging Face `id2label`, and COCO `categories`. Any other must be the names alone."""
    if isinstance(document, dict):
        for key in ("names", "id2label", "categories"):
            if key in document:
                return _counted(_of_collection(document[key]), "nc", document.get("nc"))
    return _of_collection(document)


def _of_collection(names: Any) -> List[str]:
    if isinstance(names, list):
        if all(isinstance(each, dict) and {"id", "name"} <= set(each) for each in names):
            return _by_number([(each["id"], each["name"]) for each in names])
        return _by_number([(str(number), name) for number, name in enumerate(names)])
    if isinstance(names, dict) and all(map(_is_number, names)):
        return _by_number([(number, _without_synset(name)) for number, name in names.items()])
    if isinstance(names, dict) and all(map(_is_number, names.values())):
        return _by_number([(number, name) for name, number in names.items()])
    raise _NotNames("has no list of names, and no map from numbers to names")


def _is_number(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9]{1,9}", value))


def _without_synset(name: Any) -> Any:
    """ImageNet's usual index has WordNet's id before each name."""
    is_pair = isinstance(name, list) and len(name) == 2 and isinstance(name[0], str)
    return name[1] if is_pair and re.fullmatch("n[0-9]{8}", name[0]) else name


def _by_number(pairs: Sequence[Sequence[Any]]) -> List[str]:
    names = {int(number): name for number, name in pairs if _is_number(number)}
    for number in range(len(pairs)):
        if number not in names:
            raise _NotNames(f"has no class {number}, and a model counts its classes from 0, with no gaps")
        if not (isinstance(names[number], str) and names[number].strip()):
            raise _NotNames(f"has no name for class {number}")
        if re.search("[\0\ud800-\udfff]", names[number]):
            raise _NotNames(f"has an escape that is not a character in the name of class {number}")
    return [names[number].strip() for number in range(len(pairs))]


def _counted(labels: List[str], key: str, stated: Any) -> List[str]:
    if _is_number(stated) and int(stated) != len(labels):
        raise _NotNames(f"gives {len(labels)} names, but its `{key}` is {stated}")
    return labels
