import dataclasses
import json

import cv2
import pytest

from tests.models.networks import load, session
from tunefarm.device.onboard.detect_options import Options
from tunefarm.device.onboard.detector import Detector


class ReferenceBundle:
    """What `detect` uses of a bundle, with ONNX Runtime as the engine."""

    def __init__(self, model):
        self._session = session(model.onnx)
        self.graph = {
            "inputs": [{"name": port.name, "shape": port.shape} for port in self._session.get_inputs()],
            "heads": [dataclasses.asdict(head) for head in model.heads],
            "letterbox": model.letterbox,
            "random_weights": not model.has_weights,
            "verified": True,
        }

    def run(self, inputs):
        names = [port.name for port in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, inputs), strict=True))

    def detect(self, source, **options):
        Detector(self.graph, Options(str(source), **options)).run(self.run)


@pytest.fixture(scope="session")
def fastest(real_models):
    return ReferenceBundle(load(real_models / "yolo-fastest-1.1.cfg"))


@pytest.fixture(scope="session")
def untrained():
    return ReferenceBundle(load("yolov4-tiny", classes=2, input_shapes={"": (1, 3, 32, 64)}))


@pytest.fixture(scope="session")
def dog_answers(real_models):
    return json.loads((real_models / "dog.detections.json").read_text())


@pytest.fixture(scope="session")
def write_video():
    """A .mkv is lossless."""

    def write(path, pictures):
        codec = cv2.VideoWriter.fourcc(*({".avi": "MJPG", ".mp4": "mp4v", ".mkv": "FFV1"}[path.suffix]))
        writer = cv2.VideoWriter(str(path), codec, 12, pictures[0].shape[1::-1])
        for picture in pictures:
            writer.write(picture)
        writer.release()
        return path

    return write
