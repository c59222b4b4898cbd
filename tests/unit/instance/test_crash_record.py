from shoal_cluster.instance import crash_record


def test_a_system_that_counts_no_kills_has_had_none(tmp_path, monkeypatch):
    monkeypatch.setattr(crash_record, "Path", lambda name: tmp_path / "absent")
    assert crash_record._oom_kills() == 0
