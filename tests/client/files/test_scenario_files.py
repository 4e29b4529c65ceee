"""Scenario paths in long form and as NumPy arrays."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from hedgerow import InvalidInputError
from hedgerow.files import read_scenarios
from support import make_random_problem

EXTRAS = ("cash_income", "initial_wealth", "initial_holdings", "cash_flows", "tradable", "exercise")


def build_long_frame(arrays):
    paths, dates, _ = arrays["marks"].shape
    path, date = np.divmod(np.arange(paths * dates), dates)

    def pad(values, before=0, after=0):
        return pl.Series(
            np.pad(values * 1.0, [(0, 0), (before, after)], constant_values=np.nan).ravel(), nan_to_null=True
        )

    columns = {"path": path, "date": date, "payoff": pad(arrays["payoffs"][:, None], dates - 1)}
    for index, name in enumerate("AB"):
        columns[f"mark_{name}"] = pad(arrays["marks"][..., index])
        columns[f"feature {name}"] = pad(arrays["features"][..., index], after=1)
    for index, name in ((1, "b"), (0, "a")):
        columns[f"income_{name}"] = pad(arrays["cash_income"][..., index], before=1)
        columns[f"tradable_{name}"] = pad(arrays["tradable"][..., index], after=1)
        columns[f"initial_holding_{name}"] = pad(arrays["initial_holdings"][:, index, None], after=dates - 1)
    columns |= {
        "cash_flow": pad(arrays["cash_flows"], before=1),
        "initial_wealth": arrays["initial_wealth"][path],
    }
    return pl.DataFrame(columns | {name: values[path] for name, values in arrays["exercise"].items()})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "relabel",
    [
        pl.col("path"),
        pl.col("path") * 7 + 2**60,
        "p" + pl.col("path").cast(pl.String).str.zfill(5),
        pl.col("date") / 252,
        pl.col("date").cast(pl.Date),
    ],
    ids=["integers", "sparse paths", "named paths", "years", "calendar"],
)
def test_arrays_round_trip_in_any_row_order(tmp_path, suffix, relabel):
    arrays = make_random_problem(0, paths=2000, features=2, extras=EXTRAS)[1]
    frame = build_long_frame(arrays).with_columns(relabel.name.keep())
    for rows in (frame, frame[np.random.default_rng(0).permutation(len(frame))]):
        getattr(rows, f"write_{suffix}")(tmp_path / f"a.{suffix}")
        actual = read_scenarios(tmp_path / f"a.{suffix}")
        np.testing.assert_equal(actual.arrays, arrays)
        assert actual.instrument_names == actual.feature_names == ["A", "B"]


def test_a_long_file_with_decimal_commas_may_group_thousands_late(tmp_path):
    rows = [f"{n // 2};{n % 2};{n},125;{n}" for n in range(1000)]
    for last, expected in (("999,5;9", [999.5, 9]), ("1.000;2.000", [1000, 2000])):
        text = "\n".join(["path;date;mark_a;mark_b", *rows[:-1], f"499;1;{last}"]).replace("0,125", "0,25")
        (tmp_path / "a.csv").write_text(text)
        marks = read_scenarios(tmp_path / "a.csv").arrays["marks"]
        assert [marks[0, 1].tolist(), marks[-1, 1].tolist()] == [[1.125, 1], expected]


def test_a_file_trains_a_model(client, tmp_path):
    arrays = make_random_problem(0, features=2, extras=EXTRAS)[1]
    build_long_frame(arrays).write_csv(tmp_path / "a.csv")
    losses = [
        client.fit(**inputs, updates=2).assess(**inputs).loss
        for inputs in (arrays, read_scenarios(tmp_path / "a.csv").arrays)
    ]
    assert losses[0] == losses[1]


def test_columns_can_be_named_and_a_payoff_repeated(tmp_path):
    (path := tmp_path / "a.csv").write_text("sim,t,SPX,vix,junk,payoff\n0,0,1,5,x,3\n0,1,2,6,x,3")
    with pytest.warns(UserWarning, match="not read: 'junk'"):
        actual = read_scenarios(path, instruments=["spx"], features=["VIX"])
    np.testing.assert_equal(actual.arrays, {"marks": [[[1], [2]]], "features": [[[5]]], "payoffs": [3]})


def test_numpy_files_are_read_and_validated(tmp_path):
    arrays = make_random_problem(0, features=2, extras=EXTRAS)[1]
    flat = {name: values for name, values in arrays.items() if name != "exercise"} | arrays["exercise"]
    np.savez(tmp_path / "a.npz", **flat, instrument_names=["A", "B"])
    np.testing.assert_equal(tuple(read_scenarios(tmp_path / "a.npz")), (arrays, ["A", "B"], ["feature1", "feature2"]))
    np.save(tmp_path / "a.npy", arrays["marks"][..., 0])
    marks = arrays["marks"][..., :1]
    np.testing.assert_equal(read_scenarios(tmp_path / "a.npy").arrays, {"marks": marks, "features": marks[:, :-1]})
    np.save(
        tmp_path / "a.npy",
        build_long_frame(arrays).fill_null(0).select("path", "date", "mark_A").to_numpy(structured=True),
    )
    np.testing.assert_equal(read_scenarios(tmp_path / "a.npy").arrays["marks"], marks)
    for invalid, message in (
        ({"marks": np.array([{}])}, "Python objects"),
        ({"payoff": [1]}, "has the array 'payoff'"),
    ):
        np.savez(tmp_path / "a.npz", **invalid)
        with pytest.raises(InvalidInputError, match=message):
            read_scenarios(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("", "has no row for path 99 at date 2"),
        ("99,1,1,1,0,0", "row 301: repeats path 99 at date 1, from row 300"),
        ("99,2,1,1,0,0\n0,0,1,1,0,0", "row 302: repeats path 0 at date 0, from row 2"),
        ("99,2,oops,1,0,0", "row 301, column 'mark': 'oops' is not a number"),
        ("99,2,inf,1,0,0", "row 301, column 'mark': 'inf' is not a finite number"),
        ("99,2,-1,1,0,0", "row 301, column 'mark': '-1.0' must not be negative"),
        ("99,2,,1,0,0", "row 301, column 'mark': is empty"),
        (",2,1,1,0,0", "row 301, column 'path': is empty"),
        ("99,2,1,1,,0", "row 301, column 'payoff': is empty"),
        ("99,2,1,1,0,", "row 301, column 'cash_flow': is empty"),
        ("99,2,1,1,0,0,5", "row 301, column 7: '5.0' has no column name"),
        ("99,2,1,1,0,0\n100,0,1,,0,0\n100,1,1,1,0,0\n100,2,1,1,0,0", "row 302, column 'feature': is empty"),
        ("99,2,1,1,0,0\n100,0,1,1,0,0\n100,1,1,1,2,0\n100,2,1,1,3,0", "row 303, column 'payoff': differs"),
        ("99,2,1,1,0,0\n100,0,1,1,0,4\n100,1,1,1,0,0\n100,2,1,1,0,0", "row 302, column 'cash_flow': must be zero"),
    ],
)
def test_an_error_after_the_sampled_rows_is_located(tmp_path, last, message):
    rows = [f"{n // 3},{n % 3},1.5,1,0,0" for n in range(299)]
    (tmp_path / "a.csv").write_text("\n".join(["path,date,mark,feature,payoff,cash_flow", *rows, last]))
    with pytest.raises(InvalidInputError, match=message):
        read_scenarios(tmp_path / "a.csv")


def test_the_command_line_does_not_import_the_readers():
    code = "import sys, hedgerow.cli; sys.exit('polars' in sys.modules or 'fastexcel' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
