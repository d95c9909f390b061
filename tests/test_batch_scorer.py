"""`BatchScorer`, called directly and in the workers of a local Ray instance."""

import os
import pickle
import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from oracles import assert_close, enumerate_posterior, holmes

import torchbp as tb
from torchbp.cli import main
from torchbp.scoring import scorer as scorer_module

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

# On any system this binds Ray to loopback. It is read once, when Ray is first imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

EXAMPLE = Path(__file__).parents[1] / "examples" / "score_on_ray.py"
COLUMNS = ["sprinkler=no", "sprinkler=yes", "rain=no", "rain=yes", "log_evidence"]
OPTIONS = {"targets": ["sprinkler", "rain"], "keep": "id", "backend": "einsum"}


def network():
    net = holmes()
    net.add("floor", [2, 1], [[0.3, 0.7], [0.6, 0.4]], ["rain"])
    return net


def cases(count):
    """With nulls, impossible rows, and columns of text, categories and numbers; and as indices."""
    indices = np.random.default_rng(0).integers(-1, 2, (count, 5))
    indices[:, 1] = -1

    def labels(variable, *states):
        return pa.array(states).take(pa.array(indices[:, variable], mask=indices[:, variable] < 0))

    table = {
        "watson": labels(3, "dry", "wet").dictionary_encode(),
        "id": np.arange(count),
        "floor": labels(4, 2, 1),
        "rain": labels(0, "no", "yes"),
        "holmes": labels(2, "dry", "wet"),
    }
    return pa.table(table), torch.from_numpy(indices)


def assert_scores(found, indices):
    logs, total = enumerate_posterior(network(), indices, ["sprinkler", "rain"])
    impossible = total == -torch.inf
    expected = torch.cat([logs.exp(), total.masked_fill(impossible, torch.nan)[:, None]], 1)
    assert found.column_names == ["id", *COLUMNS]
    assert found["id"].to_pylist() == list(range(len(indices)))
    assert found["rain=no"].is_null().to_pylist() == impossible.tolist()
    assert_close(torch.tensor(np.stack([found[name] for name in COLUMNS], 1)), expected, 1e-5)


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize(
    "convert",
    [
        lambda table: pa.concat_tables([table[:7], table[7:]]),
        lambda table: pa.record_batch([c.combine_chunks() for c in table], table.column_names),
        lambda table: table.to_pandas().rename(index=lambda row: f"row {row}"),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: {name: column.to_numpy() for name, column in table.to_pandas().items()},
        pa.Table.to_pydict,
        pl.from_arrow,
    ],
    ids=["table", "record batch", "pandas", "pandas on Arrow", "numpy", "lists", "polars"],
)
def test_every_format_of_batch_matches_enumeration(convert, count, monkeypatch):
    monkeypatch.setattr(scorer_module, "_PART_CELLS", 200)
    table, indices = cases(count)
    assert_scores(tb.BatchScorer(network(), **OPTIONS)(convert(table)), indices)


def test_the_rows_are_those_of_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = cases(40)[0].set_column(4, " Holmes", pa.array(["NA", "WET ", "", None] * 10))
    pq.write_table(table.append_column("__index_level_0__", table["id"]), "in.parquet")
    tb.save(network(), "net.bif")
    command = "query net.bif --cases in.parquet --keep rain id -o out.parquet"
    assert main(command.split()) == 0
    scorer = tb.BatchScorer(network(), keep=["rain", "id"])
    assert scorer(pq.read_table("in.parquet")).equals(pq.read_table("out.parquet"))


def test_columns_can_be_kept_or_ignored_whatever_they_hold():
    batch = {"image": np.ones((2, 3, 3)), "rain": ["yes", "yes"], "notes": [object(), 1]}
    options = {"targets": "rain", "ignore": ["rain", "notes"], "backend": "einsum"}
    found = tb.BatchScorer(holmes(), keep="image", **options)(batch)
    assert found["image"].chunk(0).to_numpy_ndarray().shape == (2, 3, 3)
    assert found["rain=yes"].to_pylist() == pytest.approx([0.2, 0.2])
    found = tb.BatchScorer(holmes(), **options)({"Notes": [1, 2, 3], " RAIN": ["yes"] * 3})
    assert found["rain=yes"].to_pylist() == pytest.approx([0.2] * 3)


@pytest.mark.parametrize("nothing", [{}, pa.table({}), pd.DataFrame()])
def test_a_block_without_a_schema_gives_no_rows(nothing):
    assert_scores(tb.BatchScorer(network(), **OPTIONS)(nothing), cases(0)[1])


def test_rows_without_columns_are_cases():
    found = tb.BatchScorer(holmes(), backend="einsum")(pd.DataFrame(index=[5, 6]))
    assert found["rain=yes"].to_pylist() == pytest.approx([0.2, 0.2])


def test_a_null_among_the_categories_is_unobserved():
    chunks = [pa.array(cells).dictionary_encode("encode") for cells in (["no", None], ["yes"])]
    found = tb.BatchScorer(holmes(), backend="einsum")({"rain": pa.chunked_array(chunks)})
    assert found["rain=yes"].to_pylist() == pytest.approx([0, 0.2, 1])


def test_copies_share_one_engine_and_keep_the_model_as_it_was():
    net = network()
    scorer = tb.BatchScorer(net, engine=tb.LoopyBP, **OPTIONS)
    net.tables["rain"].copy_(torch.tensor([0.5, 0.5]))
    first, second = (pickle.loads(pickle.dumps(scorer)) for _ in range(2))
    assert first.engine is second.engine is not tb.BatchScorer(net).engine
    assert first({"id": [0]})["rain=no"].to_pylist() == pytest.approx([0.8])


def test_a_device_is_needed_only_where_batches_are_scored():
    scorer = tb.BatchScorer(holmes(), device="cuda:99")
    with pytest.raises(tb.BackendError, match="cuda:99"):
        scorer({"rain": ["no"]})


@pytest.mark.parametrize(
    ("model", "options", "batch", "message"),
    [
        (tb.CliqueTreeBP(holmes()), {}, None, "needs a network, not a CliqueTreeBP"),
        (holmes(), {"engine": "loopy", "device": "cpu"}, None, "engine= takes a class"),
        (holmes(), {"targets": ["rian"]}, None, 'Did you mean "rain"'),
        (holmes(), {"backend": "fast"}, None, "fast"),
        (holmes(), {"keep": "id", "ignore": "id"}, None, "both in keep= and in ignore="),
        (holmes(), {}, [{"rain": "no"}], "not a list"),
        (holmes(), {}, {"rain": "no"}, "use map_batches"),
        (holmes(), {}, {"rain": ["no", 1]}, '"rain" has no one Arrow type'),
        (holmes(), {}, {"rain": ["no"], "watson": []}, "differ in length"),
        (holmes(), {}, {"id": [1]}, '"id" is not a variable'),
        (holmes(), {"keep": "id"}, {"rain": ["no"]}, 'There is no column "id"'),
        (holmes(), {"keep": None}, None, "keep must be a list of names"),
        (holmes(), {"ignore": "rian"}, {"rain": ["no"]}, 'no column "rian". Did you mean "rain"'),
        (holmes(), {"keep": "rain=no"}, {"rain=no": [1]}, 'two columns named "rain=no"'),
        (holmes(), {"keep": "id"}, {"id": [7, 8], "rain": ["no", "x"]}, 'Row 2.*id is 8: "x" is'),
    ],
)
def test_bad_input_is_named(model, options, batch, message):
    with pytest.raises(tb.TorchBPError, match=message):
        tb.BatchScorer(model, **{"backend": "einsum", **options})(batch)


def test_the_example_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(SystemExit, match=r'install "\.\[ray\]"'):
        runpy.run_path(EXAMPLE)


@pytest.fixture(scope="module")
def ray():
    """An instance on the loopback interface that contacts nothing else."""
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    # Ray's socket paths must be short, and pytest's folders are not.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Without this file Ray asks cloud metadata servers where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.delenv("OMP_NUM_THREADS", raising=False)
        import ray.data

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _temp_dir=home,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A folder of uneven Parquet files, one of them empty."""
    folder, (table, indices) = tmp_path_factory.mktemp("shards"), cases(300)
    for number, rows in enumerate([table[:1], table[:0], table[1:220], table[220:]]):
        pq.write_table(rows, folder / f"{number}.parquet")
    return folder, indices


def test_ray_actors_take_the_class_and_pandas_batches(ray, shards):
    scored = ray.data.read_parquet(shards[0]).map_batches(
        tb.BatchScorer,
        fn_constructor_args=[network()],
        fn_constructor_kwargs=OPTIONS,
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_format="pandas",
        batch_size=64,
    )
    found = pa.concat_tables(scored.iter_batches(batch_format="pyarrow"))
    assert_scores(found.sort_by("id"), shards[1])


def test_a_ray_worker_makes_one_engine_and_uses_the_threads_it_was_given(ray, tmp_path):
    def engine(model, **options):
        with open(tmp_path / str(os.getpid()), "a") as log:
            print(torch.get_num_threads(), file=log)
        return tb.CliqueTreeBP(model, **options)

    scorer = tb.BatchScorer(network(), engine=engine, device="cpu", **OPTIONS)
    dataset = ray.data.range(8, override_num_blocks=8)
    assert len(dataset.map_batches(scorer, batch_format="pyarrow").take_all()) == 8
    assert {log.read_text() for log in tmp_path.iterdir()} == {"1\n"}


def test_the_numpy_batches_of_ray_are_refused(ray):
    dataset = ray.data.from_arrow(cases(20)[0])
    with pytest.raises(Exception, match='Give map_batches batch_format="pyarrow"'):
        dataset.map_batches(tb.BatchScorer(network(), **OPTIONS)).take_all()


def test_the_example(ray, shards, tmp_path, monkeypatch):
    tb.save(network(), tmp_path / "net.bif")
    arguments = [EXAMPLE, tmp_path / "net.bif", shards[0], tmp_path / "scores", "id"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(EXAMPLE)
    assert_scores(
        pq.read_table(tmp_path / "scores").sort_by("id").select(["id", *COLUMNS]), shards[1]
    )
