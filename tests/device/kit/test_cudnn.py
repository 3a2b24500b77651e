"""The script that times cuDNN, on a STAND-IN for PyTorch whose GPU is faster than its Python."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tunefarm.device.peers import time_cudnn

KERNEL_MS, PYTHON_MS = 0.004, 0.03
CONV = {"batch": 1, "channels": 8, "filters": 8, "groups": 1, "image": [4, 4], "kernel": [3, 3], "precision": "float16"}


class Gpu:
    def __init__(self):
        self.now_ms = 0.0
        self.capturing = None

    def conv2d(self, *_):
        if self.capturing:
            assert self.now_ms, "cuDNN cannot try its algorithms in a capture"
            self.capturing.kernels += 1
        else:
            self.now_ms += PYTHON_MS

    def new_graph(self):
        def replay():
            self.now_ms += graph.kernels * KERNEL_MS

        graph = SimpleNamespace(kernels=0, replay=replay)
        return graph

    @contextmanager
    def capture(self, graph):
        self.capturing = graph
        yield
        self.capturing = None

    def new_event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda later: later.at_ms - event.at_ms)
        event.record = lambda: setattr(event, "at_ms", self.now_ms)
        return event


@pytest.mark.parametrize(("cuda", "wanted_ms", "graph_launch"), [("12.2", KERNEL_MS, True), ("10.2", PYTHON_MS, False)])
def test_cudnn_is_timed_by_a_graph_where_pytorch_has_them(monkeypatch, cuda, wanted_ms, graph_launch):
    gpu = Gpu()
    torch = MagicMock(__version__="1.10.0")
    torch.version.cuda = cuda
    torch.nn.functional.conv2d = gpu.conv2d
    torch.cuda.configure_mock(CUDAGraph=gpu.new_graph, graph=gpu.capture, Event=gpu.new_event)
    monkeypatch.setitem(sys.modules, "torch", torch)
    found = time_cudnn.measure([{**CONV, "stride": 1, "pad": 1, "dilation": 1}])
    assert found["ms"] == [pytest.approx(wanted_ms)] and found["graph_launch"] == graph_launch
