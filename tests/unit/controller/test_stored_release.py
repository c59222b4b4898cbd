"""A note of a release must open in every later release of Shoal. Never change the values that are pinned here."""

import msgspec

from shoal_cluster.config.document import Document
from shoal_cluster.controller.stored_release import Mark, StoredRelease, StoredRevision, contents_of, mark_of
from shoal_cluster.repository.listing import File
from shoal_cluster.repository.revision import Revision

TEXT = 'max_batch_size: 4 parameters { key: "b" value { string_value: "c" } } parameters { key: "a" value {} }'
REVISION = Revision(
    id="good",
    model="m",
    version=1,
    location="/models/m",
    files=[File("01/model.py", 4, "1700")],
    document=Document("m", "/models/m/config.pbtxt", TEXT),
    config=b"\x0a\x01m",
    labels={"y": ["cat", "dog"]},
    warnings=[],
    folder="01",
    version_labels=("stable",),
)
MARK = Mark(
    id="good",
    outline="6539dbe172cea2e6941dcfa492c34e5c",
    stamps="58028350d6ab0766b0c5bfbfd2f67cf1",
    contents="8cb1396aca3ee5ea465d3e00720f2bed",
)
STORED = StoredRevision.of(REVISION, MARK)
RELEASE = StoredRelease(3, [STORED], [], True, [Mark("bad")], "it failed", {1: 2.5}, {1: None})
NOTE = bytes.fromhex(
    "88a673657269616c03a6737461626c65918ba46d61726b84a26964a4676f6f64a76f75746c696e65d9203635333964626531373263656132"
    "653639343164636661343932633334653563a67374616d7073d9203538303238333530643661623037363662306335626662666432663637"
    "636631a8636f6e74656e7473d9203863623133393661636133656535656134363564336530303732306632626564a776657273696f6e01a8"
    "6c6f636174696f6ea92f6d6f64656c732f6da6666f6c646572a23031a566696c65739193ab30312f6d6f64656c2e707904a431373030a66f"
    "726967696eb62f6d6f64656c732f6d2f636f6e6669672e7062747874a474657874d9666d61785f62617463685f73697a653a203420706172"
    "616d6574657273207b206b65793a202262222076616c7565207b20737472696e675f76616c75653a20226322207d207d20706172616d6574"
    "657273207b206b65793a202261222076616c7565207b7d207da769735f6a736f6ec2a6636f6e666967c4030a016da66c6162656c7381a179"
    "92a3636174a3646f67ae76657273696f6e5f6c6162656c7391a6737461626c65a870726576696f757390a977656e745f6261636bc3a87265"
    "6a65637465649184a26964a3626164a76f75746c696e65a0a67374616d7073a0a8636f6e74656e7473a0ab726f6c6c65645f6261636ba969"
    "74206661696c6564a7776569676874738101cb4004000000000000a573706c69748101c0"
)


def test_a_note_that_was_stored_opens():
    release = StoredRelease.decode(NOTE)
    assert release == RELEASE and release.stable[0].revision("m") == REVISION
    assert StoredRelease.decode(RELEASE.encode()) == RELEASE


def test_a_revision_has_the_mark_that_was_stored(tmp_path):
    (tmp_path / "01").mkdir()
    (tmp_path / "01/model.py").write_text("pass")
    assert mark_of(REVISION, contents_of(REVISION, tmp_path)) == MARK
    assert contents_of(REVISION, tmp_path / "nowhere") == ""


def test_neither_a_default_nor_a_count_of_instances_changes_a_mark():
    document = Document("m", "elsewhere", TEXT + " instance_group { count: 2 } version_policy { all {} }")
    assert mark_of(msgspec.structs.replace(REVISION, document=document, config=b""), MARK.contents) == MARK
