"""A report, in words."""

from typing import List, Optional, Sequence

from tunefarm.device.onboard.peaks import peaks_line
from tunefarm.device.shared.wire import Fields


def _cell(value: Optional[float], form: str) -> str:
    return "-" if value is None else format(value, form)


def _layer_lines(layers: Sequence[Fields]) -> List[str]:
    width = max([5] + [len(layer["task"]) for layer in layers])
    columns = (
        ("Default ms", "default_ms", ".4f"),
        ("   Best ms", "best_ms", ".4f"),
        ("  cuDNN ms", "cudnn_ms", ".4f"),
        ("Of peak", "share_of_peak", ".0%"),
        ("Rank corr.", "rank_correlation", ".2f"),
    )
    lines = ["  ".join([f"{'Layer':<{width}}", "Timed", *(title for title, _, _ in columns)])]
    for layer in layers:
        cells = (_cell(layer[key], form).rjust(len(title)) for title, key, form in columns)
        lines.append("  ".join([f"{layer['task']:<{width}}", f"{len(layer['trials']):>5}", *cells]))
    return lines


def figure_lines(report: Fields) -> List[str]:
    lines = [f"Peaks: {peaks_line(report['peaks'])}."] if report["peaks"] else []
    layers = [layer for layer in report["layers"] if layer["trials"]]
    if layers:
        lines += _layer_lines(layers)
    for precision in sorted({layer["precision"] for layer in layers}, reverse=True):
        own, rated = [layer for layer in report["layers"] if layer["precision"] == precision], report["estimated_for"]
        if all(layer["default_ms"] for layer in own):
            default_ms, best_ms = (
                sum(layer["calls"] * layer[key] for layer in own) for key in ("default_ms", "best_ms")
            )
            lines.append(
                f"In {precision}, the convolutions of {report['timed_model']} add up to {default_ms:.3f} ms with the "
                f"defaults for sm_{rated['arch']} with {rated['sms']} SMs, and to {best_ms:.3f} ms with the best timed."
            )
    if report["cudnn"] and "reason" in report["cudnn"]:
        lines.append(f"cuDNN was not timed: {report['cudnn']['reason']}.")
    elif report["cudnn"] and not report["cudnn"]["graph_launch"]:
        lines.append("This PyTorch has no CUDA graphs, so cuDNN's times for small layers may be Python's.")
    if report["graph_launch"] is not None:
        how = "as one launch of a CUDA graph" if report["graph_launch"] else "kernel by kernel, with no CUDA graph"
        lines.append(f"The whole model ran {how}.")
    lines += [f"Skipped {each['name']}: {each['reason']}." for each in report["skipped"]]
    if report["simulated"]:
        lines.append("The GPU is simulated: the checks count, and the timings say nothing about a real one.")
    return lines
