"""The README's and the manual's examples, against the server that `make serve` starts."""

import re
import subprocess

import shoal
from shoal_cluster.config.options import ModelOptions
from tests.support.models import ROOT
from tests.support.serving import shoal as command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_readmes_request_gets_the_readmes_reply(server):
    request, reply = blocks(PAGES[0], "console")[0].removeprefix("$ ").splitlines()
    assert subprocess.check_output(request.replace("localhost:8000", server.http), shell=True, text=True) == reply
    assert blocks(PAGES[0], "python")[0].partition("\n")[2] == (ROOT / "configs/models/doubler/1/model.py").read_text()
    assert blocks(ROOT / "docs/models.md", "pbtxt") == [(ROOT / "configs/models/doubler/config.pbtxt").read_text()]


def test_the_curl_line_printed_at_start_works(server):
    assert '"outputs"' in subprocess.check_output(re.search(r"curl .*", server.log)[0], shell=True, text=True)


def test_the_python_snippets_hold(server):
    snippets = [code for page in PAGES[1:] for code in blocks(page, "python")]
    assert snippets
    for code in snippets:
        exec(code.replace("localhost:8001", server.grpc), {"shoal": shoal})


def test_the_manuals_backend_is_the_example_that_it_links_to():
    page, example = ROOT / "docs/architecture.md", ROOT / "examples/sklearn_backend"
    assert (example / "shoal_sklearn.py").read_text() in blocks(page, "py")
    (entry_point,) = blocks(page, "toml")
    assert entry_point in (example / "pyproject.toml").read_text()


def test_links_flags_and_parameters_in_the_manual_exist():
    flags = "".join(command(name, "--help").stdout for name in ("serve", "status", "load", "bench"))
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], f"{page}: {anchor}"
        for flag in re.findall(r"`(--[a-z_-]+)", page.read_text()):
            assert flag in flags, f"{page}: {flag}"
    documented = re.findall(r"`shoal\.(\w+)`", (ROOT / "docs/models.md").read_text())
    assert set(ModelOptions.__struct_fields__) <= set(documented)
