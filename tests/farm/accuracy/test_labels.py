from pathlib import Path

import pytest

from tunefarm.core.errors import InputError
from tunefarm.farm.accuracy.labels import Label, read_labels

PICTURES = [Path("a.1.jpg"), Path("b.png"), Path("c.png")]


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "a.1.txt").write_bytes(b"\xef\xbb\xbf1 0.5 0.5 0.5 1.002 \r\n\r\n0.0\t.25  2.5e-1 0.5 0.5")
    (tmp_path / "b.TXT").write_text("")
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    first = [Label(1, (0.25, 0, 0.75, 1)), Label(0, (0, 0, 0.5, 0.5))]
    assert read_labels(tmp_path, PICTURES, 2) == {PICTURES[0]: first, PICTURES[1]: []}


def test_polygons_keypoints_and_repeated_lines(tmp_path):
    (tmp_path / "b.txt").write_text("0 0.1 0.2 0.9 0.3 0.5 0.8\n" * 2 + "1 0.5 0.5 1 1 0.1 0.1 0.2 0.2\n")
    assert read_labels(tmp_path, PICTURES, 2, keypoint_numbers=4)[PICTURES[1]] == [
        Label(0, (0.1, 0.2, 0.9, 0.8)),
        Label(1, (0, 0, 1, 1)),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"dog 0.5 0.5 0.1 0.1", "line 3: 'dog .* is not numbers"),
        (b"0 0,5 0,5 0,1 0,1", "line 3: .* is not numbers"),
        (b"0 0.5 0.5 0.1 0.1 0.9", "line 3: .* has 6 numbers, so it is neither"),
        (b"0 10 10 90 10 50 90", "line 3: .* is not a box or a polygon in fractions"),
        (b"0 0.5 0.5 -0.005 0.1", "line 3: .* is not a box"),
        (b"2 0.5 0.5 0.1 0.1", "line 3: there is no class 2. The model's are 0 to 1"),
        (b"0 320 240 50 50", "line 3: '0 320 240 50 50' is not a box"),
        (b"0 nan 0.5 0.1 0.1", "line 3: '0 nan .* is not a box"),
        (b"\xff\xfe", "Save it as UTF-8"),
    ],
)
def test_every_bad_file_is_named(tmp_path, line, message):
    for name in ("b.txt", "c.txt"):
        (tmp_path / name).write_bytes(b"0 0.5 0.5 0.1 0.1\n\n" + line)
    with pytest.raises(InputError, match=rf"b\.txt.*{message}.*\n.*c\.txt"):
        read_labels(tmp_path, PICTURES, 2)
