"""On this CPU, no variant lets a filter's results suffer from large channels that it gives no weight."""

import numpy as np
import pytest

from tests.device.runtime.bundles import bundle_of_model
from tunefarm import Bundle
from tunefarm.boards.session.host import host_board
from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.compiler.variants.space import space_for

ROWS, DEPTH, FILTERS = 40, 512, 320


@pytest.fixture(scope="module")
def device():
    return host_board().device


def results_by_variant(folder, device, model, inputs):
    (task,) = find_tasks(model)
    for name, schedule in {one.variant: one for one in reversed(space_for(task, device).starters())}.items():
        with Bundle(bundle_of_model(folder / name, model, device, choose=lambda _, one=schedule: one)) as bundle:
            (result,) = bundle.run({"input0": inputs.astype("float32")}).values()
        yield name, result


def dense_model(weights):
    g = Graph()
    return g.model(g.op("MatMul", g.input(ROWS, DEPTH), weights))


def test_a_dense_layer_keeps_the_digits_of_its_small_block(tmp_path, device):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(DEPTH, FILTERS)).astype("float32")
    weights[: DEPTH // 2, FILTERS // 2 :] = weights[DEPTH // 2 :, : FILTERS // 2] = 0
    inputs = rng.normal(size=(ROWS, DEPTH)).astype("float32")
    inputs[:, DEPTH // 2 :] *= 1000
    wanted = (inputs.astype("float64") @ weights)[:, : FILTERS // 2]
    for name, result in results_by_variant(tmp_path, device, dense_model(weights), inputs):
        assert np.abs(result[:, : FILTERS // 2] - wanted).max() < 1e-5 * wanted.std(), name


def test_a_window_keeps_the_digits_of_its_small_block(tmp_path, device):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(64, 64, 3, 3)).astype("float32")
    weights[:32, 32:] = weights[32:, :32] = 0
    inputs = rng.normal(size=(1, 64, 12, 12)).astype("float32")
    inputs[:, 32:] *= 1000
    windows = np.lib.stride_tricks.sliding_window_view(inputs.astype("float64"), (3, 3), (2, 3))
    wanted = np.einsum("ncyxij,fcij->nfyx", windows, weights[:32])
    g = Graph()
    for name, result in results_by_variant(
        tmp_path, device, g.model(g.op("Conv", g.input(*inputs.shape), weights)), inputs
    ):
        assert np.abs(result[:, :32] - wanted).max() < 1e-4 * wanted.std(), name


def test_a_dense_layer_hands_on_an_infinity(tmp_path, device):
    weights = np.random.default_rng(0).normal(size=(DEPTH, FILTERS)).astype("float32")
    inputs = np.ones((ROWS, DEPTH))
    inputs[3, 7] = np.inf
    for name, result in results_by_variant(tmp_path, device, dense_model(weights), inputs):
        assert np.array_equal(result[3], np.inf * weights[7]), name
        assert np.isfinite(np.delete(result, 3, 0)).all(), name
