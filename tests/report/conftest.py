import shutil

import pytest
from scripted import as_predicted, failed, problem, run
from support import in_process

from autotune.space.space import load_space
from autotune.study.outputs import write_outputs

HOSTILE = "=cmd()</script><img src=x onerror=\"document.title='owned'\">\x1b[31m"


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """A scripted study with a crash, configs over the budget, and markup in its name and its log."""
    folder, orders = tmp_path_factory.mktemp("measured"), []

    def answer(order):
        orders.append(order)
        return failed("crash", HOSTILE) if len(orders) == 4 else as_predicted(order, memory=1.06)

    of = problem(load_space("default").fix({"cpu_offloading_num_layers": 0, "bucket_size": None}))
    study = run(answer, of, trials=10)
    job = study.setup.job
    trials = tuple(trial.but(folder=f"trials/{trial.number:04}") for trial in study.trials)
    study = study.but(setup=study.setup.but(job=job.but(model=job.model.but(name=HOSTILE))), trials=trials)
    (folder / "trials/0003").mkdir(parents=True)
    (folder / "trials/0003/trial.log").write_text(f"the log says {HOSTILE}")
    write_outputs(folder, study)
    return folder


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
        # The browser's own toolbar is made of web pages too, which would double the time of each test.
        toolbar = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton"
        light = ["--disable-gpu", "--disable-software-rasterizer", f"--disable-features={toolbar}"]
        yield playwright.chromium.launch(executable_path=path, args=[*quiet, *light])


@pytest.fixture
def page(browser):
    """Fails the test on any console error, and on any request that leaves this machine."""
    page, problems = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.set_default_timeout(90_000)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))

    def refuse(route):
        problems.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(("file:", "http://127.0.0.1:")), refuse)
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="session")
def flagship(tmp_path_factory):
    """The flagship's predicted study: its folder, and what the terminal showed."""
    folder = tmp_path_factory.mktemp("flagship")
    return folder, in_process("--model=esm2-15b", "--gpus=8", "--backend=predict", "--out", folder).stdout
