import csv
import gzip
import io
import math
import os
import re
import subprocess
import sys

import pyarrow.csv
import pyarrow.parquet
import pytest

import torchbp as tb
from torchbp.backends.choice import BACKENDS
from torchbp.cli import main

# P(rain, wet): (no, <5) 0.72, (no, >=5) 0.08, (yes, <5) 0, (yes, >=5) 0.2.
CASES = "id,rain,wet\na,,>=5\nb,,\nc,yes,<5\nd,,<5\n"
RAIN = [5 / 7, 0.2, None, 0.0]
LOG_EVIDENCE = [math.log(0.28), 0.0, None, math.log(0.72)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    net = tb.BayesianNetwork()
    net.add("rain", ["no", "yes"], [0.8, 0.2])
    net.add("wet", ["<5", ">=5"], [[0.9, 0.1], [0, 1]], ["rain"])
    net.add("=a=b", ["c=d", "e"], [0.25, 0.75])
    tb.save(net, tmp_path / "net.bif")
    (tmp_path / "cases.csv").write_text(CASES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def query(capfd):
    def query(arguments, status=0):
        assert main(["query", "net.bif", *arguments.split()]) == status
        return capfd.readouterr()

    return query


def columns_of(text):
    return {name: cells for name, *cells in zip(*csv.reader(io.StringIO(text)), strict=True)}


def numbers(cells):
    return pytest.approx([float(cell) if cell else None for cell in cells], abs=1e-6)


def test_one_case_is_a_table(query):
    assert query("--evidence wet=>=5 --evidence =a=b=c=d --targets rain wet").out == (
        "variable  state  probability\n"
        "rain      no          0.2857  ######\n"
        "          yes         0.7143  ##############\n"
        "wet       <5          0.0000\n"
        "          >=5         1.0000  observed\n"
        "\n"
        f"log evidence: {math.log(0.28 * 0.25):.4f}\n"
    )


def test_one_case_as_a_row(query, folder):
    query("--evidence wet=>=5 -o out.csv")
    assert numbers(columns_of((folder / "out.csv").read_text())["rain=yes"]) == [5 / 7]


@pytest.mark.parametrize("batch_cells", [1, 1000])
def test_cases_to_csv(query, monkeypatch, batch_cells):
    monkeypatch.setattr("torchbp.cli.batches.BATCH_CELLS", batch_cells)
    out, err = query("--cases cases.csv --keep wet id --targets rain")
    columns = columns_of(out)
    assert list(columns) == ["wet", "id", "rain=no", "rain=yes", "log_evidence"]
    assert columns["id"] == ["a", "b", "c", "d"]
    assert columns["wet"] == [">=5", "", "<5", "<5"]
    assert numbers(columns["rain=yes"]) == RAIN
    assert numbers(columns["log_evidence"]) == LOG_EVIDENCE
    assert err == "torchbp: Impossible cases, whose cells are left empty: 1 of 4.\n"


def test_cases_to_parquet_with_shared_evidence(query):
    assert query("--cases cases.csv --keep id --evidence =a=b=e -o out.parquet").out == ""
    columns = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert columns["id"] == ["a", "b", "c", "d"]
    assert columns["rain=yes"] == pytest.approx(RAIN, abs=1e-6)
    assert columns["=a=b=e"] == pytest.approx([1, 1, None, 1])
    assert columns["log_evidence"][1] == pytest.approx(math.log(0.75))


def test_uai_evidence_and_no_cases(query, folder):
    (folder / "cases.evid").write_text("2\n1 1 1\n0\n")
    assert numbers(columns_of(query("--cases cases.evid").out)["rain=yes"]) == RAIN[:2]
    (folder / "cases.csv").write_text("wet\n")
    assert query("--cases cases.csv --targets rain").out == '"rain=no","rain=yes","log_evidence"\n'


def test_text_cannot_become_a_formula(query, folder):
    (folder / "cases.csv").write_text("@id\n=1+1\n-3\n+1e5\n-2+A1\n @SUM(A1)\n007\n")
    columns = columns_of(query("--cases cases.csv --keep @id --targets =a=b").out)
    assert list(columns) == ["'@id", "'=a=b=c=d", "'=a=b=e", "log_evidence"]
    assert columns["'@id"] == ["'=1+1", "-3", "+1e5", "'-2+A1", "' @SUM(A1)", "007"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--evidence rain", "VAR=STATE"),
        ("--evidence rian=yes", 'Did you mean "rain"?'),
        ("--evidence wet=>=6", '">=6" is not a state of wet'),
        ("--evidence rain=yes rain=no", "two different states"),
        ("--evidence rain=yes wet=<5", "probability zero"),
        ("--targets snow", '"snow" is not a variable'),
        ("--device abacus", "abacus"),
        ("--cases absent.csv", "absent.csv: No such file"),
        ("--cases cases.csv", "--keep"),
        ("--cases cases.csv --keep id --evidence rain=no", "rain is given both"),
        ("--cases cases.csv --keep id -o ./cases.csv", "would overwrite the input"),
        ("--format mar --targets rain", "leave out --targets"),
        ("-o out.xlsx", "Workbooks are not written"),
        ("-o net.bif", "would overwrite the input"),
        ("-o absent/out.csv", "absent/out.csv: No such file"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(query, folder, arguments, message):
    (folder / "out.csv").write_text("old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    out, err = query(f"-o out.csv {arguments}", status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("engine", ["elimination", "polytree", "loopy"])
def test_every_engine_is_exact_on_a_tree(query, engine):
    out, err = query(f"--cases cases.csv --keep id --engine {engine} --dtype float64")
    assert numbers(columns_of(out)["rain=yes"]) == RAIN
    assert numbers(columns_of(out)["log_evidence"]) == LOG_EVIDENCE
    assert err.count("\n") == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "command",
    ["query", "mpe", "sample", "info", "plot -o a.png", "fit --cases cases.csv --keep id -o a.bif"],
)
def test_the_device_and_the_backend_reach_the_engine(monkeypatch, capfd, command, backend):
    def refuse(engine, model, **options):
        raise tb.BackendError(f"{options['backend']} on {options['device']}")

    monkeypatch.setattr(tb.CliqueTreeBP, "__init__", refuse)
    name, *rest = command.split()
    assert main([name, "net.bif", *rest, "--device", "cuda:1", "--backend", backend]) == 1
    assert capfd.readouterr().err == f"torchbp: {backend} on cuda:1\n"


def test_a_named_backend_answers(query, backend):
    out, _ = query(f"--cases cases.csv --keep id --device cpu --backend {backend}")
    assert numbers(columns_of(out)["rain=yes"]) == RAIN


def test_cases_that_do_not_converge_are_counted_once(query, folder, monkeypatch):
    monkeypatch.setattr("torchbp.cli.batches.BATCH_CELLS", 1)
    net = tb.load("net.bif")
    # Messages pass only once the network needs a second cluster.
    net.add("slip", ["no", "yes"], [[0.9, 0.1], [0.3, 0.7]], ["wet"])
    tb.save(net, "net.bif")
    (folder / "cases.csv").write_text("slip\nyes\nno\nyes\n")
    err = query("--cases cases.csv --engine loopy --max-iter 2 --damping 0.9").err
    assert re.fullmatch(r"torchbp: Cases that did not converge: 3 of 3\. .*\n", err)
    assert query("--cases cases.csv --engine loopy --max-iter 2 --damping 0.9 --tol 0").err == ""


def test_empty_rows_keep_their_place_and_are_reported(query, folder):
    (folder / "cases.csv").write_text("note,rain,wet\n,,\nhi,no,<5\n,,\nx,yes,\n")
    out, err = query("--cases cases.csv --keep note")
    assert columns_of(out)["note"] == ["", "hi", "", "x"]
    assert numbers(columns_of(out)["rain=yes"]) == [0.2, 0, 0.2, 1]
    assert re.fullmatch(r"torchbp: cases.csv: Rows of delimiters only.*: 2, from line 2.*\n", err)


def test_uai_results(query, folder):
    (folder / "cases.evid").write_text("2\n1 1 1\n0\n")
    query("--cases cases.evid -o net.uai.MAR")
    task, *lines = (folder / "net.uai.MAR").read_text().splitlines()
    assert (task, len(lines)) == ("MAR", 2)
    assert numbers(lines[0].split()) == [3, 2, 2 / 7, 5 / 7, 2, 0, 1, 2, 0.25, 0.75]
    task, *lines = query("--cases cases.csv --keep id --format PR").out.split()
    assert task == "PR"
    assert numbers(lines) == [math.log10(0.28), 0, -math.inf, math.log10(0.72)]


@pytest.mark.parametrize("task", ["MAR", "PR"])
def test_uai_results_match_the_competition(reference_data, capfd, task):
    model = reference_data / "uai2014" / "Promedus_14.uai"
    (path,) = model.parent.glob(f"{model.name}.gz") if not model.exists() else [model]
    assert main(["query", str(path), "--cases", f"{model}.evid", "--format", task]) == 0
    found = capfd.readouterr().out.split()
    expected = model.with_suffix(f".uai.{task}").read_text().split()
    assert found[0] == expected[0]
    assert list(map(float, found[1:])) == pytest.approx(list(map(float, expected[1:])), abs=1e-4)


def test_parquet_keeps_types_and_text_formats_guard_them(query, folder):
    kept = {"n": [7, -3], "note": pyarrow.array(["=1", "a"]).dictionary_encode(), "l": [[1], []]}
    pyarrow.parquet.write_table(pyarrow.table({"wet": [">=5", None], **kept}), "in.parquet")
    query("--cases in.parquet --keep n note l -o out.pq")
    columns = pyarrow.parquet.read_table("out.pq").to_pydict()
    assert [columns[name] for name in kept] == [[7, -3], ["=1", "a"], [[1], []]]
    assert columns["rain=yes"] == pytest.approx(RAIN[:2])
    assert "not text" in query("--cases in.parquet --keep n note l", status=1).err
    pyarrow.parquet.write_table(pyarrow.table(kept).drop_columns("l"), "in.parquet")
    assert query("--cases in.parquet --keep n note --format tsv").out.count('7\t"\'=1"\t0.8') == 1


@pytest.mark.parametrize("kind", ["csv", "gzip", "parquet"])
def test_cases_from_a_pipe(query, monkeypatch, kind):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("cases.csv"), parquet := io.BytesIO())
    text = CASES.encode()
    read_end, write_end = os.pipe()
    os.write(write_end, {"csv": text, "gzip": gzip.compress(text)}.get(kind, parquet.getvalue()))
    os.close(write_end)
    with open(read_end) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert numbers(columns_of(query("--cases - --keep id").out)["rain=yes"]) == RAIN
        assert query("--cases -", status=1).err.startswith("torchbp: stdin: The file has no header")


def test_a_terminal_gets_a_progress_bar(query, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert " cases/s]" in query("--cases cases.csv --keep id -o out.csv").err


def test_info(capfd):
    assert main(["info", "net.bif", "--variables"]) == 0
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert {"variables 3", "tables 3, with 8 entries", "wet <5 and >=5 rain"} <= set(lines)


def test_convert():
    assert main(["convert", "net.bif", "copy.net.gz"]) == 0
    assert tb.load("copy.net.gz").tables["wet"].tolist() == [[0.9, 0.1], [0, 1]]


@pytest.mark.parametrize("arguments", ["--keep id", "--damping 0.5", "--engine exact"])
def test_wrong_options_are_one_line(arguments, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["query", "net.bif", *arguments.split()])
    assert capfd.readouterr().err.count("\n") == 1


def test_ctrl_c_is_quiet(query, folder, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(tb.CliqueTreeBP, "marginals", interrupt)
    assert query("--cases cases.csv --keep id -o out.csv", status=130) == ("", "")
    assert sorted(path.name for path in folder.iterdir()) == ["cases.csv", "net.bif"]


@pytest.mark.parametrize(("option", "text"), [("--help", "examples:"), ("--version", "torchbp 0.")])
def test_help_does_not_wait_for_torch(option, text):
    command = [sys.executable, "-X", "importtime", "-m", "torchbp", option]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert text in run.stdout
    assert "torch" not in run.stderr.split()


def test_a_closed_pipe_is_quiet(folder):
    (folder / "cases.csv").write_text("wet\n" + ">=5\n" * 50_000)
    command = [sys.executable, "-m", "torchbp", "query", "net.bif", "--cases", "cases.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'"rain=no"')
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
