import pytest

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tenant_file import read_tenants
from shoal_cluster.core.tenants import LOWEST_PRIORITY, Tenant
from shoal_cluster.core.tokens import digest
from tests.support.models import ROOT


@pytest.fixture
def read(tmp_path):
    for name in ("a", "b", "search.tokens", "analytics.tokens"):
        (tmp_path / name).write_text(f"token-{name}\n")
    (tmp_path / "empty").touch()

    def read(text, encoding="utf-8"):
        (path := tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
        return read_tenants(str(path))

    return read


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_the_manuals_file_is_read_as_people_save_it(read, newline, encoding):
    text = (ROOT / "docs/sharing.md").read_text().partition("```yaml\n")[2].partition("```")[0]
    search, analytics = read(text.replace("\n", newline), encoding)
    assert (search.tenant, search.tokens, search.models) == (Tenant("search", 3), {digest("token-search.tokens")}, None)
    assert analytics.tenant == Tenant("analytics", 1, LOWEST_PRIORITY, 100)
    assert (analytics.max_requests_per_sec, analytics.models) == (50, {"all-MiniLM-L6-v2"})


def test_names_that_yaml_would_take_for_numbers_stay_names(read):
    (rules,) = read("007: {token_file: a, models: [no, 1.10]}")
    assert (rules.tenant.name, rules.models) == ("007", {"no", "1.10"})


@pytest.mark.parametrize(
    ("rest", "line", "problem"),
    [
        ("  wieght: 3", 3, "no setting 'wieght'"),
        ("  weight: 0", 3, "a number above 0"),
        ("  weight: .inf", 3, "a number above 0"),
        ("  weight: nan", 3, "a number above 0"),
        ("  weight:", 3, "a number above 0"),
        ("  priority: high", 3, "or lowest"),
        ("  max_sequences: 1.5", 3, "whole number"),
        ("  models: {a: b}", 3, "list of names"),
        ("  token_file: b", 3, "comes twice"),
        ("\tweight: 3", 3, "not YAML"),
        ("a:\n  token_file: b", 3, "comes twice"),
        ("b:\n  weight: 2", 3, "needs a token_file"),
        ("b:\n  token_file: a", 3, "has a token of 'a'"),
        ("b:\n  token_file: gone", 4, "cannot read"),
        ("b:\n  token_file: empty", 4, "holds no token"),
        ("b: b", 3, "the settings of tenant 'b'"),
        ("b/c: {token_file: b}", 3, "cannot name a tenant"),
    ],
)
def test_a_mistake_names_its_line(read, rest, line, problem):
    with pytest.raises(ConfigError, match=f"tenants.yaml, line {line}: .*{problem}"):
        read(f"a:\n  token_file: a\n{rest}\n")


@pytest.mark.parametrize("text", ["", "# nobody yet", "{}", "- a"])
def test_a_file_without_tenants_does_not_leave_the_server_open(read, text):
    with pytest.raises(ConfigError, match="tenant"):
        read(text)
