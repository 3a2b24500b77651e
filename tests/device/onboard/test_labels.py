"""Class names, from each kind of file that people have them in."""

import sys

import pytest

from tunefarm.device.onboard.detect_options import DetectError
from tunefarm.device.onboard.labels import read_labels
from tunefarm.farm.jobs.options import EndsOptions

NAMES = ["no", "stop sign", "007"]
DATA_YAML = "path: ../datasets\ntrain: images/train  # 128\nnc: 3\nnames:\n  0: no\n  2: 007\n  1: stop sign\n"

READ = [
    ("data.yaml", DATA_YAML),
    ("data.yaml.txt", DATA_YAML.replace("\n", "\r\n")),
    ("data.yml", "names: [no, 'stop sign',\n  007]  # all\nroboflow:\n  version: 2\n"),
    ("data.yaml", "names:\n- no\n- stop sign\n- 007\ndownload: !!python/object/apply:os.getcwd []\n"),
    ("list.txt", "- no\n- stop sign\n- 007\n"),
    ("index.txt", "{0: 'no',\n 1: \"stop sign\",\n 2: '007'}"),
    ("printed.txt", "['no', 'stop sign', '007']"),
    ("names.json", '[\n"no",\n"stop sign",\n"007"\n]'),
    ("names", '{"2": "007", "0": "no", "1": "stop sign"}'),
    ("class_to_idx.json", '{"007": 2, "no": 0, "stop sign": 1}'),
    ("config.json", '{"id2label": {"0": "no", "1": "stop sign", "2": "007"}, "hidden_size": 8}'),
    ("index.json", '{"0": ["n01440764", "no"], "1": ["n01443537", "stop sign"], "2": ["n01484850", "007"]}'),
    ("notes.json", '{"categories":[{"id":1,"name":"stop sign"},{"id":0,"name":"no"},{"id":2,"name":"007"}]}'),
    ("labels.txt", "0: no\n2: 007\n1: stop sign\n"),
    ("labels.csv", "0,no\n1,stop sign\n2,007\n"),
    ("labels.csv", 'name;id;\n"stop sign";1;\nno;0;\n007;2;\n;;\n'),
    ("labels.csv", "Classes\n\ncolour,Name,class_id\nred,no,0\n,stop sign,1\nblue,007,2\n"),
    ("labels.csv", "no\nstop sign\n007\n"),
]


@pytest.mark.parametrize(("name", "text"), READ)
def test_each_form_gives_the_names_as_they_are_written(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert read_labels(str(tmp_path / name), 3) == NAMES
    assert EndsOptions(names=str(tmp_path / name)).ends() == {"names": tuple(NAMES)}


@pytest.mark.parametrize(
    "names",
    [
        ["[", '"', "#", "-", "{", "=", "'", ":", "0"],
        ["tench, Tinca tinca", "sign: stop", "<background>", "train"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["10 euros", "5 euros", "1,000 yen"],
    ],
)
def test_odd_names_on_plain_lines_stay_as_they_are(tmp_path, names):
    (tmp_path / "obj.names").write_text("\n".join(names))
    assert read_labels(str(tmp_path / "obj.names")) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", "path: ../datasets\nnc: 2\n", "no list of names"),
        ("data.txt", "path: ../datasets\nnc: 2\n", "has the line 'path: ../datasets'"),
        ("data.yaml", "names: data/coco.names\n", "no list of names"),
        ("data.yaml", "nc: 3\nnames: [a, b]\n", "gives 2 names, but its `nc` is 3"),
        ("data.yaml", "names:\n  1: a\n  2: b\n", "has no class 0"),
        ("data.yaml", "names:\n  0: a\n  0: b\n", "has the key '0' twice"),
        ("data.yaml", "names:\n  0: a\n  1:\n", "no name for class 1"),
        ("data.yaml", "names: [a, b\n", "not valid YAML"),
        ("deep.json", "[" * 5000, "nested too deeply"),
        ("names.json", '["a",\n"b",\n', "not valid JSON"),
        ("names.json", '{"a": 0, "b": 0}', "has no class 1"),
        ("coco.json", '{"categories": [{"id": 1, "name": "a"}]}', "has no class 0"),
        ("map.pbtxt", "item {\n  id: 1\n  name: 'a'\n}\n", "has the line 'item {'"),
        ("labels.xml", "<labels>\n<name>a</name>\n</labels>\n", "not a class's name"),
        ("names.py", 'CLASSES = (\n"a",\n"b")\n', "not a class's name"),
        ("labels.csv", "id,shape,colour\n0,a,red\n1,b,blue\n", "is a table, but not"),
        ("names.json", '["a", "\\ud800"]', "not a character"),
        ("labels.txt", "id,name\n0,a\n1,b\n", "on every line but one"),
        ("labels.txt", "# Classes\na\n", "not a class's name"),
        ("labels.txt", "1 b\n0 a\n", "out of order"),
        ("obj.data", "classes = 2\nnames = absent.names\n", "absent.names, which is not found"),
        ("net.cfg", "[yolo]\nclasses=2\n", "no `names =`"),
    ],
)
def test_anything_else_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DetectError, match=message):
        read_labels(str(tmp_path / name))


def test_darknets_data_file_leads_to_its_names(tmp_path, monkeypatch):
    for folder in ("darknet/data", "other/data"):
        (tmp_path / folder).mkdir(parents=True)
    settings = tmp_path / "darknet/data/obj.data"
    settings.write_text("classes= 3\ntrain  = data/train.txt\n#names = old.names\nnames = data/obj.names\n")
    (tmp_path / "darknet/data/obj.names").write_text("\n".join(NAMES))
    assert read_labels(str(settings)) == NAMES
    (tmp_path / "other/data/obj.names").write_text("a\nb\nc\n")
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(DetectError, match="a different file from different folders"):
        read_labels(str(settings))


def test_a_board_without_pyyaml_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    (tmp_path / "data.yaml").write_text(DATA_YAML)
    with pytest.raises(DetectError, match=r"apt install python3-yaml.*export --names"):
        read_labels(str(tmp_path / "data.yaml"))
