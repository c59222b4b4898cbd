"""The status page in Chromium, on two nodes with a router each."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.clients import Traffic
from tests.support.cluster import Cluster
from tests.support.models import XY, option, scaler, write_model
from tests.support.processes import send_signal
from tests.support.serving import shoal
from tests.support.stateful import DIGITS, sequences
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
expect.set_options(timeout=60_000)

LONG = "sentence_embeddings_multilingua"
MARKUP = "<img src=x onerror=alert(1)>"
ERROR = f"{MARKUP} and a line of some length that says what went wrong"
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
LOWEST_CONTRAST = """() => {
    const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((value) => value / 255)
        .map((value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
        .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
    const paper = luminance(getComputedStyle(document.body).backgroundColor);
    const inks = [...document.querySelectorAll("td, th, p")].map((cell) => luminance(getComputedStyle(cell).color));
    return Math.min(...inks.map((ink) => Math.max(ink / paper, paper / ink)));
}"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_head()
        cluster.add_worker()
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_model(models, "pool", XY + 'instance_group { name: "workers" count: 3 }', scaler(2))
    write_model(models, "talk", XY + sequences(""), DIGITS)
    for name in (LONG, "spare", "split"):
        write_model(models, name, XY + option("shoal.min_instances", 0) + "version_policy { all {} }", scaler(1))
    write_model(models, "split", None, scaler(2), version=2)
    (models / "token").write_text("secret")
    flags = ["--routers=2", "--router-placement=apart", "--model-control-mode=explicit", "--load-model=*"]
    with cluster.serve(models, *flags, f"--token-file={models}/token", f"--admin-token-file={models}/token") as served:
        served._headers = {"Authorization": "Bearer secret"}
        status = served.status()
        (router,) = (router for router in status["routers"] if router["node"] == status["controller"]["node"])
        served.http, served.router_pid = router["http"], router["pid"]
        write_model(models, LONG, None, f"raise ValueError({ERROR!r})")
        assert not served.post(f"/v2/repository/models/{LONG}/load").ok
        served.unload("spare")
        yield served


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def locked(browser, server):
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page, errors, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append((request.method, request.url.split("/")[2])))
        page.goto(f"http://{server.http}/ui")
        yield page
    assert not errors and set(asked) == {("GET", server.http)}


@pytest.fixture
def page(locked):
    enter(locked, "secret")
    expect(locked.locator("#models")).to_be_visible()
    return locked


def enter(page, token):
    page.fill("#token", token)
    page.press("#token", "Enter")


def rows(page, table, name):
    return page.locator(f"#{table} tbody", has=page.get_by_text(name, exact=True))


def cell(page, name, column):
    return rows(page, "models", name).locator(f'[data-label="{column}"]')


def test_a_wrong_token_is_called_that_and_the_right_one_outlasts_a_reload(locked):
    expect(locked.locator("#summary")).to_have_text("This server needs a token.")
    for token, words in (("wrong", r"refused\.$"), ("“secret”", "curly quotes"), ("secret", "Server shoal has")):
        enter(locked, token)
        expect(locked.locator("#summary")).to_have_text(re.compile(words))
    locked.reload()
    expect(locked.locator("#models")).to_be_visible()
    expect(locked.locator("#login")).to_be_hidden()


def test_problems_come_first_and_each_state_has_its_tone(page):
    assert page.locator("h2:visible").first.inner_text() == "Problems"
    expect(page.locator("#problems")).to_contain_text(ERROR)
    assert page.locator("img").count() == 0
    for name, text, tone in (("pool", "ready", "good"), ("spare", "unloaded", "quiet"), (LONG, "asleep", "warning")):
        expect(cell(page, name, "State")).to_have_text(text)
        expect(cell(page, name, "State")).to_have_class(tone)
    expect(cell(page, "pool", "Instances")).to_have_text("3")
    expect(rows(page, "instances", "pool").locator("tr:not(.note) td:first-child")).to_have_text(
        ["workers_0", "workers_1", "workers_2"]
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_on_a_desktop(page, scheme):
    page.emulate_media(color_scheme=scheme)
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    name, note = cell(page, LONG, "Model"), rows(page, "models", LONG).locator(".note")
    assert name.bounding_box()["height"] < 35 and note.bounding_box()["height"] < 50
    assert page.evaluate("[...document.querySelectorAll('section')].every((s) => s.scrollWidth <= s.clientWidth)")


def test_on_a_phone_nothing_is_off_the_screen_and_a_selection_stays(page, server):
    page.set_viewport_size({"width": 390, "height": 700})
    assert (
        page.evaluate("Math.max(...[...document.querySelectorAll('td')].map((c) => c.getBoundingClientRect().right))")
        <= 390
    )
    rows(page, "models", LONG).locator(".note td").select_text()
    server.y("pool")
    expect(cell(page, "pool", "p50")).to_contain_text("ms")
    assert ERROR in page.evaluate("getSelection().toString()")


def test_one_request_and_one_failure_stay_in_a_stated_window(page, server):
    server.y("pool")
    server.post("/v2/models/pool/infer", {"inputs": []})
    expect(page.locator("#models > p")).to_have_text(re.compile("cover the last [5-9] s"))
    expect(cell(page, "pool", "Failed")).to_have_text("1")
    assert float(cell(page, "pool", "Requests/s").inner_text()) > 0 and cell(page, "pool", "p99").inner_text()


def test_weights_sequences_and_the_journal_are_shown(page, server):
    assert server.post("/shoal/models/split/traffic", {"1": 3, "2": 1}).ok
    server.y("talk", sequence_id=1, sequence_start=True)
    expect(cell(page, "split", "Traffic")).to_have_text(["75%", "25%"])
    expect(cell(page, "talk", "Sequences")).to_have_text("1")
    expect(page.locator("#journal")).to_contain_text("It survives")


def test_a_death_stays_on_the_page_and_in_the_status_after_the_replacement(page, server):
    os.kill(server.instances("pool")[0]["pid"], signal.SIGKILL)
    expect(page.locator("#problems")).to_contain_text(re.compile("workers_0 of pool.*SIGKILL.*It was replaced"))
    expect(page.locator("#recent-events")).to_contain_text(re.compile("workers_0.*is ready again.*SIGKILL"))
    printed = shoal("status", f"--url={server.http}", f"--token-file={server.repository}/token").stdout
    assert re.search("replacing instance workers_0.*SIGKILL", printed)


def test_a_frozen_router_gives_a_warning_with_the_age_of_the_figures(page, server):
    with Traffic(lambda _: server.y("pool"), clients=1):
        send_signal(server.router_pid, signal.SIGSTOP)
        try:
            expect(page.locator("#summary")).to_have_text("The server is not answering.")
            expect(page.locator("#age")).to_have_text(re.compile(r"The figures are \d+ s old"))
            expect(page.locator("#tables")).to_have_class("stale")
        finally:
            os.kill(server.router_pid, signal.SIGCONT)
    expect(page.locator("#age")).to_be_empty()


def test_a_draining_node_and_then_a_stopped_server_are_shown(page, server, cluster):
    eventually(lambda: len(server.routers()) == 2)
    expect(rows(page, "processes", "router")).to_have_count(2)
    cluster.drain(cluster.nodes[1])
    expect(page.locator('#nodes [data-label="State"].warning')).to_have_text("draining")
    expect(page.locator("#problems")).to_contain_text(re.compile(f"node {cluster.nodes[1].id[:8]}It is being drained"))
    server.process.terminate()
    expect(page.locator("#summary")).to_have_text("The server cannot be reached.")
