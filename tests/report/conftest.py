import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from benchmarks.synthetic_history import fill
from tests.conftest import ROOT
from tests.report.histories import History
from tunefarm import Results
from tunefarm.store.database import Database

matplotlib.use("agg")

NOTEBOOKS = ROOT / "notebooks"
FEW_TURNS = f"""import runpy
patch = runpy.run_path({str(ROOT / "tests/rig/few_turns.py")!r})
patch["take_few"](setattr)"""
OFF_THE_NETWORK = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "results", "create") as database:
        yield database


@pytest.fixture
def history(database):
    return History(database)


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    fill(folder, 300, tasks=3, boards=2)
    fill(folder, 3, "three", tasks=2, boards=1)
    return Results(folder)


@pytest.fixture(scope="session")
def run_notebook(tmp_path_factory):
    def run(name, results):
        notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
        notebook.cells.insert(0, nbformat.v4.new_code_cell(FEW_TURNS))
        clone = tmp_path_factory.mktemp("clone")
        (clone / "notebooks").mkdir()
        (clone / "tunefarm.toml").write_text(f"results = '{results}'")
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TUNEFARM_CONFIG", raising=False)
            patch.delenv("MPLBACKEND", raising=False)
            NotebookClient(notebook, timeout=500).execute(cwd=str(clone / "notebooks"))
        return [output for cell in notebook.cells for output in cell.get("outputs", [])]

    return run


@pytest.fixture(scope="session")
def first_look(run_notebook, tmp_path_factory):
    """A folder with the real job that a notebook runs when it finds none, and that notebook's outputs."""
    folder = tmp_path_factory.mktemp("first-look")
    return folder, run_notebook("trial-latency.ipynb", folder)


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK)


@pytest.fixture
def page(browser):
    """With `errors`, from the console, and `urls`, all that it asked for."""
    with browser.new_context() as context:
        page = context.new_page()
        page.errors, page.urls = [], []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type in ("error", "warning") and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
