"""The short form of benchmarks/cuda_compile.py."""

import runpy
import sys

from tests.conftest import ROOT


def test_cuda_10_2_takes_the_default_kernels_of_yolov3_tiny_and_sampled_ones(with_cuda102, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cuda_compile.py", "yolov3-tiny", "--samples", "10"])
    status = runpy.run_path(str(ROOT / "benchmarks" / "cuda_compile.py"))["main"]()
    printed = capsys.readouterr().out
    assert status == 0 and "sampled candidates: 10 of 10 compiled" in printed, printed
