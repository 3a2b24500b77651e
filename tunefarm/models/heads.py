"""Chooses a model's head on evidence. A head stands only if exactly one reading of the outputs bears it out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunefarm.core.ends import HeadKind, Preprocessing, WholeHead
from tunefarm.models.box_forms import grid_of
from tunefarm.models.box_heads import BoxCheck, box_readings, wanted_shape
from tunefarm.models.class_heads import checked_classifier, class_readings, holds_features
from tunefarm.models.evidence import Evidence, Misfit
from tunefarm.models.metadata import Description

_DETECTORS: tuple[HeadKind, ...] = ("yolov5", "yolov8", "end2end", "yolox")


class NoHead(Exception):
    """Why a model has no head, and what can be done."""


class HeadChoice:
    """`picture_for` gives the preprocessing that goes with a kind of head."""

    def __init__(self, evidence: Evidence, picture_for: Callable[[HeadKind], Preprocessing]) -> None:
        self._evidence = evidence
        self._picture_for = picture_for

    def head(self, stated: Description) -> WholeHead:
        """Raises NoHead, which names the heads that do fit."""
        if stated.no_decoder:
            raise NoHead(f"There is no decoder for {stated.no_decoder!r}, which the model's metadata says it is.")
        if not stated.kinds:
            raise NoHead(f"The model does not say what its outputs mean. {self._advice(stated)}")
        fitting, reasons = self._fitting(_with_other_form(stated), stated)
        if stated.end2end:
            fitting = [head for head in fitting if head.kind == "end2end"] or fitting
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            choices = "; or ".join(map(_reading_text, fitting))
            raise NoHead(
                f"The model can be read in {len(fitting)} ways: {choices}. "
                "Settle it with --names, or choose the outputs with --output-names."
            )
        reason = reasons[0] if reasons else self._shape_misfit(stated)
        raise NoHead(f"{reason} {self._advice(stated)}")

    def _fitting(
        self, kinds: Sequence[HeadKind], stated: Description, is_stated: bool = True
    ) -> tuple[list[WholeHead], list[str]]:
        """The heads that fit, and for each other reading why it does not."""
        fitting, reasons = [], []
        for kind in kinds:
            picture = self._picture_for(kind)
            if kind == "classifier":
                readings = class_readings(self._evidence, picture, len(stated.names))
            else:
                readings = list(box_readings(kind, stated, self._evidence, picture))
            for reading in readings:
                try:
                    if kind == "classifier":
                        fitting.append(checked_classifier(reading, self._evidence, picture))
                    else:
                        fitting.append(BoxCheck(reading, stated, self._evidence, picture, is_stated).checked())
                except Misfit as misfit:
                    masks = f", with {reading.prototypes} as its masks' prototypes" if reading.prototypes else ""
                    output = self._evidence.described(reading.output)
                    reasons.append(f"The head {kind} does not fit {output}{masks}: {misfit}.")
        return fitting, reasons

    def _shape_misfit(self, stated: Description) -> str:
        kind = stated.kinds[0]
        classes = len(stated.names)
        size = self._evidence.input_size(self._picture_for(kind))
        wanted = f"1x{classes or 'CLASSES'}" if kind == "classifier" else wanted_shape(kind, stated, size)
        given = ", ".join(map(self._evidence.described, self._evidence.outputs))
        with_names = f" with {classes} class names" if classes else ""
        return f"The head {kind}{with_names} needs a float output such as {wanted}, but the model gives {given}."

    def _advice(self, stated: Description) -> str:
        """Names only options that have been tried, and that something speaks for."""
        others = [kind for kind in _DETECTORS if kind not in stated.kinds]
        kinds = [kind for kind in others if len(self._fitting([kind], stated, is_stated=False)[0]) == 1]
        if kinds:
            flags = " or ".join(f"--head {kind}" for kind in kinds)
            which = ", whichever takes pictures as the model was trained" if len(kinds) > 1 else ""
            return f"Submit or export it with {flags}{which}."
        if stated.nms and (tensor := self._tensor_before_nms(stated)):
            return f"Submit it with --output-names {tensor}, which its NMS takes."
        unnamed, _ = self._fitting(stated.kinds, replace(stated, names=()), is_stated=False)
        if len(unnamed) == 1 and unnamed[0].classes:
            return f"It has {unnamed[0].classes} classes, so --names needs as many."
        readings = class_readings(self._evidence, self._picture_for("classifier"), 0)
        if "classifier" not in stated.kinds and any(not holds_features(self._evidence, h.output) for h in readings):
            return "If it is a classifier, submit or export it with --head classifier, and its own --mean and --std."
        return "No other head fits it." if stated.kinds else "No head fits it."

    def _tensor_before_nms(self, stated: Description) -> str | None:
        size = self._evidence.input_size(self._picture_for("yolov8"))
        values = 4 + len(stated.names) + math.prod(stated.keypoint_shape)
        maps = {name: port.shape[1] for name, port in self._evidence.outputs.items() if len(port.shape) == 4}
        values += sum(maps.values())
        for name, (shape, _) in reversed(self._evidence.inner_tensors().items()):
            if len(shape) == 3 and shape[1] == values and grid_of(shape[2], size):
                return ",".join([name, *maps])
        return None


def _with_other_form(stated: Description) -> list[HeadKind]:
    """Exports of one model come with and without its last selection of boxes, and older ones do not say which."""
    kinds = list(stated.kinds)
    if "yolov8" in kinds and (stated.end2end is not False or stated.nms):
        kinds.append("end2end")
    elif "end2end" in kinds and stated.end2end:
        kinds.append("yolov8")
    return kinds


def _reading_text(head: WholeHead) -> str:
    classes = f" with {head.classes} classes" if head.classes else ""
    masks = f" and masks from {head.prototypes}" if head.prototypes else ""
    return f"{head.output} as {head.kind}{classes}{masks}"
