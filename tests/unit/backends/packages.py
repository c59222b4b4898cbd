"""Lays packages out in a folder as an installer would, with a real dist-info."""

import tomllib

import numpy as np

from tests.support.models import ROOT

EXAMPLE = ROOT / "examples/sklearn_backend"
FEATURES = np.float32([[5.1, 3.5, 1.4, 0.2], [6.0, 2.7, 4.1, 1.3], [6.9, 3.1, 5.8, 2.3]])


def install(folder, name, entry_points, modules=(), group="shoal.backends"):
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{key} = {value}" for key, value in entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    for filename, source in dict(modules).items():
        (folder / filename).write_text(source)
    return info


def install_example(folder):
    pyproject = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())
    filenames = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    ((group, entry_points),) = pyproject["project"]["entry-points"].items()
    modules = {filename: (EXAMPLE / filename).read_text() for filename in filenames}
    install(folder, pyproject["project"]["name"], entry_points, modules, group)


def save_classifier(repository, name, config=None):
    # The tests that import this module but need no classifier are spared the second that these imports take.
    import joblib
    from sklearn.datasets import load_iris
    from sklearn.tree import DecisionTreeClassifier

    iris, folder = load_iris(), repository / name
    (folder / "1").mkdir(parents=True)
    classifier = DecisionTreeClassifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
    joblib.dump(classifier, folder / "1/model.joblib")
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    return folder
