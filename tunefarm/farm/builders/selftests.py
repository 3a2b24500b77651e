"""A job's self-test, worked out once and kept in its folder.

ONNX Runtime's last bits depend on the host's CPU, and a job must export the same bytes wherever its folder is taken.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import safe_open

from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.reference import selftest_of
from tunefarm.core.model import Model
from tunefarm.core.operands import Operand
from tunefarm.core.precision import Precision
from tunefarm.core.program import RoundingLimit, SelfTest

_FILE = "selftest.safetensors"
_DRAFT = ".selftest"


@dataclass(frozen=True)
class _Header:
    """A self-test but for its outputs, with the digest of what it was made for."""

    digest: str
    inputs: dict[str, Operand]
    tolerance: float
    rounding: dict[str, RoundingLimit]
    caution: str | None


@dataclass(frozen=True)
class SelfTestSource:
    """All that a self-test depends on."""

    model: Model
    network: Network
    precision: Precision
    kept: Collection[str]

    def _digest(self) -> str:
        digest = hashlib.sha256(self.model.onnx)
        digest.update(json.dumps([self.precision, sorted(self.kept), self.network.widened]).encode())
        return digest.hexdigest()

    def _worked_out(self) -> SelfTest:
        return selftest_of(self.model, self.network, self.precision, self.kept)

    def keep(self, folder: Path) -> None:
        test = self._worked_out()
        header = _Header(self._digest(), dict(test.inputs), test.tolerance, dict(test.rounding), test.caution)
        outputs = {name: np.asarray(values, order="C") for name, values in test.outputs.items()}
        (folder / _DRAFT).write_bytes(safetensors.numpy.save(outputs, {"header": json.dumps(asdict(header))}))
        (folder / _DRAFT).replace(folder / _FILE)

    def selftest(self, folder: Path) -> SelfTest:
        """The one kept in `folder`, unless that is for other weights or other layers in float32."""
        if not (folder / _FILE).exists():
            return self._worked_out()
        with safe_open(folder / _FILE, "numpy") as file:
            header = TypeAdapter(_Header).validate_json(file.metadata()["header"])
            if header.digest != self._digest():
                return self._worked_out()
            outputs = {name: file.get_tensor(name) for name in self.network.outputs}
        return SelfTest(header.inputs, outputs, header.tolerance, header.rounding, header.caution)
