"""A class's name has one meaning throughout the source."""

import re
from collections import Counter

from tests.support.models import ROOT

# Triton's Python API and Shoal's own client have these names for their users.
PUBLIC = ("backends/triton_python/messages.py", "client/requests.py", "client/responses.py")


def test_no_two_modules_export_classes_of_one_name():
    paths = (path for folder in ("cluster", "deployments") for path in (ROOT / folder).rglob("*.py"))
    sources = (path.read_text() for path in paths if not str(path).endswith(PUBLIC))
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class ([A-Z]\w*)", source))
    assert len(names) > 200 and [name for name, count in names.items() if count > 1] == []
