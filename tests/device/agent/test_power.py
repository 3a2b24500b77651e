"""Which sensor gives the whole board's draw. The files are written from documents, and not from a board."""

import pytest

from tests.device.agent.trees import write_tree
from tunefarm.device.onboard.power import PowerRail

INA238 = "sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/"


@pytest.mark.parametrize(
    ("chip", "label", "drawn_mw"),
    [("264", {"label": "VIN"}, 24500), ("264", {}, 24500), ("264", {"label": "MOTORS"}, None), ("234", {}, None)],
)
def test_thors_input_is_on_an_ina238(tmp_path, chip, label, drawn_mw):
    monitor = {INA238 + name: text for name, text in {"power1_input": 24_500_000, **label}.items()}
    root = write_tree(tmp_path, {"proc/device-tree/compatible": f"nvidia,tegra{chip}\0", **monitor})
    assert PowerRail(root).read_mw() == drawn_mw
