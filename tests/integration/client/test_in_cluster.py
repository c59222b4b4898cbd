"""Tests the client's features that only a Ray driver has."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shoal
from tests.support.clients import ONE
from tests.support.models import ROOT

IO = {"inputs": {"x": (np.float32, [-1])}, "outputs": {"y": ("FP32", [-1])}}


@pytest.fixture
def ray(started):
    import ray

    return ray


def adder(amount):
    class Adder(shoal.Model):
        """A model that adds a constant to its input."""

        def infer(self, inputs):
            return {"y": inputs["x"] + amount}

    return Adder


def test_a_class_is_served_replaced_and_unloaded_without_a_repository(started):
    for amount in (1, 2):
        assert started.load(adder(amount), **IO) == "Adder"
        assert started.infer("Adder", {"x": ONE})["y"].item() == 1 + amount
    started.unload("Adder")
    with pytest.raises(shoal.NotFound):
        started.infer("Adder", {"x": ONE})
    with pytest.raises(shoal.ConfigError, match="lists no output"):
        started.load(adder(1), name="mute")
    started.unload("mute")


def test_a_class_is_loaded_with_the_modules_that_are_there_now(started, tmp_path):
    class Scaler(shoal.Model):
        async def infer(self, inputs):
            sys.path.append(folder)
            return {"y": inputs["x"] * __import__("edited").FACTOR}

    folder = str(tmp_path)
    for factor in (2, 30):
        (tmp_path / "edited.py").write_text(f"FACTOR = {factor}")
        assert started.infer(started.load(Scaler, **IO), {"x": ONE})["y"].item() == factor
    started.unload("Scaler")


def test_a_list_takes_its_inputs_type(server):
    assert (
        server.infer("double", {"x": [[1, 0.25]]})["y"].tolist()
        == server.predict("double", {"x": [[1, 0.25]]})["y"].tolist()
        == [[2, 0.5]]
    )
    with server.create_session("double") as session:
        assert session.make_callable(["x"], ["y"])([[3]])[0].item() == 6


def test_an_object_ref_goes_to_the_instance_and_a_wrong_one_fails_alone(started, ray):
    big = np.ones((1, 500_000), np.float32)
    assert started.infer("double", {"x": ray.put(big)})["y"].sum() == 1_000_000
    futures = []
    for value in (ONE[0], np.ones(3, np.float32)):
        request = started.create_request("double")
        request.add_input("x", ray.remote(num_cpus=0)(lambda value=value: value).remote(), dims=[1, 1])
        futures.append(request.infer_async())
    assert futures[0].result(60)["y"].item() == 2
    with pytest.raises(shoal.InvalidRequest, match=r"is FP32\[3\], not FP32\[1,1\]"):
        futures[1].result(60)
    assert started.infer("sum", {"x": ray.put(ONE)}, correlation_id=5, start=True, end=True)["y"].item() == 1


def test_over_grpc_neither_classes_nor_object_refs_are_taken(started, ray):
    with shoal.connect(started.status()["routers"][0]["grpc"]) as remote:
        for attempt in (lambda: remote.load(adder(1), **IO), lambda: remote.infer("double", {"x": ray.put(ONE)})):
            with pytest.raises(shoal.Unsupported):
                attempt()


def test_the_server_object_works_inside_ray_tasks(server, ray):
    task = ray.remote(num_cpus=0)(lambda server, x: server.infer("double", {"x": x})["y"].item())
    assert ray.get([task.remote(server, ONE * n) for n in (1, 2)]) == [2, 4]


def test_the_server_object_works_inside_ray_data(started, ray):
    import ray.data

    rows = ray.data.from_numpy(np.arange(16, dtype=np.float32).reshape(16, 1))
    doubled = rows.map_batches(lambda batch: started.infer("double", {"x": batch["data"]}), batch_size=8)
    assert sorted(row["y"].item() for row in doubled.take_all()) == list(range(0, 32, 2))


def test_importing_shoal_imports_nothing_else_and_a_grpc_client_needs_no_ray():
    code = (
        "import sys, shoal; assert 'numpy' not in sys.modules; [getattr(shoal, name) for name in shoal.__all__];"
        "shoal.connect('127.0.0.1:1').close(); assert 'ray' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_manuals_first_script_runs(started, capsys):
    script = re.search(r"```py\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    exec(script.replace("shoal.serve()", "shoal.connect()"), {"__name__": "__main__"})
    assert "[[2. 4.]]" in capsys.readouterr().out


def test_predict_gives_a_driver_what_it_gives_over_grpc(server):
    assert server.predict("double", {"x": np.float32([[2]])}) == {"y": [[4]]}
    assert server.predict("repeat", {"x": np.float32([[3]])})["y"].tolist() == [[0], [1], [2]]


def test_a_class_may_use_a_package_without_an_init_file(started, tmp_path, monkeypatch):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/factor.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("bare.factor")

    class Bare(shoal.Model):
        def infer(self, inputs):
            return {"y": inputs["x"] * module.VALUE}

    assert started.infer(started.load(Bare, **IO), {"x": ONE})["y"].item() == 7
    started.unload("Bare")


def test_a_class_keeps_the_modules_that_it_was_loaded_with(started, tmp_path, monkeypatch):
    def release(factor):
        (tmp_path / "kept/factor.py").write_text(f"VALUE = {factor}")
        module = importlib.import_module("kept.factor")

        class Kept(shoal.Model):
            def infer(self, inputs):
                return {"y": inputs["x"] * module.VALUE + int(Path(module.__file__).with_name("offset").read_text())}

        return started.infer(started.load(Kept, **IO), {"x": ONE})["y"].item()

    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/__init__.py").touch()
    (tmp_path / "kept/offset").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    assert [release(2), release(30)] == [3, 31]
    (tmp_path / "kept/factor.py").write_text("VALUE = 500")
    started.rollback("Kept")
    assert started.infer("Kept", {"x": ONE})["y"].item() == 3
    started.unload("Kept")
