import importlib
import json
from pathlib import Path


def test_the_speed_pass_times_every_feature_and_compares_cells(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    script, path = importlib.import_module("speed_pass"), tmp_path / "pass.json"
    monkeypatch.setitem(script.KINDS, "deep", script.KINDS["deep"]._replace(variables=10))
    monkeypatch.setattr(script, "_MOST_REPEATS", 1)
    options = f"--quick --models deep --cases 1 --no-peers --json {path}"
    monkeypatch.setattr("sys.argv", ["speed_pass.py", *options.split()])
    script.main()

    report = json.loads(path.read_text())
    warm = {(c["feature"], c["interface"], c["variables"]): c["warm"] for c in report["cells"]}
    assert len({feature for feature, _, _ in warm}) == 11
    assert {interface for _, interface, _ in warm} == set(script.INTERFACES)
    ratios = {(gap["kind"], gap["cell"]["feature"]): gap["ratio"] for gap in report["gaps"]}
    assert (
        ratios["frame over tensor", "mpe"] == warm["mpe", "frame", 10] / warm["mpe", "tensor", 10]
    )
    assert "feature over marginals" in capsys.readouterr().out
