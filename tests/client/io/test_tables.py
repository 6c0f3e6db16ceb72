"""Parquet, and CSV as people save it."""

import bz2
import decimal
import gzip
import io
import random as python_random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import afield as af
from data_files import assert_same, random, saved
from web_server import WebServer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
nan = np.nan
CLEAN = "größe,b,c\n1.5,-2,30\n4.25,,6e3\n7,8.5,9\n"
VALUES = np.array([[1.5, -2, 30], [4.25, nan, 6000], [7, 8.5, 9]])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]


@pytest.fixture
def csv(ctx, tmp_path):
    """Reads a file of that text."""

    def read(content, file="a.csv", **options):
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return af.read(tmp_path / file, **options).numpy()

    return read


@pytest.fixture
def parquet(ctx, tmp_path):
    def read(columns_, **options):
        pq.write_table(pa.table(columns_), tmp_path / "a.parquet", 2)
        return af.read(tmp_path / "a.parquet", **options).numpy()

    return read


WITH_HEADER = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "quoted decimal commas": "".join('"' + x.replace(";", '","') + '"\n' for x in GERMAN.split()),
    "a BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last break": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "an empty row above": ",,\n" + CLEAN,
    "a title of the same width": "Sales, north, Q1\n\n" + CLEAN,
    "a title in the middle": ",Sales,\n" + CLEAN,
    "padding": CLEAN.replace(",", " , "),
    "a title": "Report\n" + CLEAN,
    "a padded title": "Report,,\n,,\n" + CLEAN,
    "a title with a comma": "Report,\n" + CLEAN,
    "two titles": "Sales, 2024\nby region, in euros, net, final\n\n" + CLEAN,
    "Excel's hint": "sep=;\r\n" + GERMAN,
    "comments": "# made by, a, tool\n# " + CLEAN,
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "NA": CLEAN.replace(",,", ",NA,"),
    "a true minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "Windows-1252": GERMAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(GERMAN.encode("utf-8-sig")),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
}


@pytest.mark.parametrize("how", WITH_HEADER)
def test_a_table_as_people_save_it_gives_the_same_tensor(csv, tmp_path, how):
    assert_same(csv(content := WITH_HEADER[how], "A.CSV"), VALUES)
    assert_same(csv(content, columns=["c", "größe"], rows=(1, None)), VALUES[1:, [2, 0]])
    assert af.describe(tmp_path / "a.csv") == dict.fromkeys(["größe", "b", "c"], ((3,), float))


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "\ufeff" + BODY,
        "Report\n" + BODY,
        GERMAN.partition("\n")[2],
        BODY.replace("\n", ",\n"),
    ],
)
def test_a_table_without_a_header_loses_no_row(csv, content):
    assert_same(csv(content), VALUES)
    assert_same(csv(content, columns=[-1, 0]), VALUES[:, [2, 0]])
    with pytest.raises(KeyError, match="has no header"):
        csv(content, columns=["b"])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1.5\n2\n", {}, [[1.5], [2]]),
        ('my column\n1.5\n""\n2\n', {}, [[1.5], [nan], [2]]),
        ("x\nNA\nNA\n", {}, [[nan], [nan]]),
        ("1,2\n", {}, [[1, 2]]),
        ("a,b\n", {}, np.empty((0, 2))),
        ("Report,\nx,y\n1,2\n", {"columns": "x"}, [[1]]),
        ("x,y\n1,2\n3,4\n", {"name": "y"}, [2, 4]),
        ("Preis, EUR;Menge, kg\n1,5;2,5\n3,5;4,5\n", {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("a;b\n1,234;5,678\n", {}, [[1.234, 5.678]]),
        ("5.1,3.5,setosa\n4.9,3,setosa\n", {"columns": [0, 1]}, [[5.1, 3.5], [4.9, 3]]),
        ("bob,,\nann,2,3\n", {"columns": [1, 2]}, [[nan, nan], [2, 3]]),
        ("country,2019,2020\nPeru,1,2\n", {"columns": [1, 2]}, [[1, 2]]),
        ("id,10,20\n1,2,3\n", {"columns": ["20"]}, [[3]]),
        ("#,x\n1,2\n", {"columns": ["#"]}, [[1]]),
        ('n,t\n1,"a\n\n,b"\n2,5" pipe\n', {"columns": ["n"]}, [[1], [2]]),
        ("#17,5\n#18,6\n#19,7\n", {"columns": [1]}, [[5], [6], [7]]),
        ("Drama|War;61.5\nA|B|C;8\n", {"columns": [1]}, [[61.5], [8]]),
        ("g,v\nDrama|War,0.5\nA|B,1.5\n", {"name": "v"}, [0.5, 1.5]),
        ("n;v\nDoe, J;1,5\nRoe, K;2,5\n", {"name": "v"}, [1.5, 2.5]),
        ("2020-01-01,1900,1901\n2020-01-02,1,2\n", {"columns": [1]}, [[1900], [1]]),
        ("NA,1850,1851\n5,2,3\n", {}, [[nan, 1850, 1851], [5, 2, 3]]),
        ("Ann,1950,1951\nBob,1948,\nCy,1960,2020\n", {"columns": [1]}, [[1950], [1948], [1960]]),
        ("Ann,1990,1995\nBob,,\nCy,1980,\n", {"columns": [1]}, [[1990], [nan], [1980]]),
        ("late,\n,2\n,3\nsick,4\n", {"columns": [1]}, [[nan], [2], [3], [4]]),
        ("name,x\nAnn,\nBob,\n", {"columns": [1]}, [[nan], [nan]]),
        (",2019,2020\nPeru,1,2\nChile,3,4\n", {"columns": [1, 2]}, [[1, 2], [3, 4]]),
        (",0\n0,1.5\n1,2.5\n", {"name": "0"}, [1.5, 2.5]),
        (",0,1\n0,1.5,2\n", {}, [[0, 1.5, 2]]),
        ("Title\n\nx\n1\n2\n", {}, [[1], [2]]),
        ('a,b\n1,"1,234"\n', {"name": "a"}, [1]),
        ("BZh,FEA1\n1,2\n", {}, [[1, 2]]),
        ("ok,x\nTrue,1\nfalse,2\n,3\n", {}, [[1, 1], [0, 2], [nan, 3]]),
        (f"a,b\n{2**60},1e300\n-inf,{2**53}\n", {}, [[2**60, 1e300], [-np.inf, 2**53]]),
    ],
)
def test_tables_that_are_easy_to_misread(csv, content, options, expected):
    assert_same(csv(content, **options), np.array(expected, float))
    assert_same(csv(content, rows=(0, 9), **options), np.array(expected, float))


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"header": "a b c"}, {"fmt": "%9.2f"}])
def test_what_numpy_saves_as_text_is_read(csv, options):
    np.savetxt(text := io.StringIO(), VALUES, **options)
    assert_same(csv(text.getvalue(), "a.txt"), VALUES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n1,2\n3\n4,5\n", "line 3 .* has 1 field.*, where the table has 2"),
        ("a,b\n1,2\n" + "3,4,5\n" * 9, "line 2 .* has 2 field"),
        ("1,2\n" + "3,4,5\n" * 9, "line 2 .* has 3 field"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2 .* has 3 field"),
        ("a,b\n1,2\nTotal,2\n", "'Total', on line 3"),
        ("a,b\nkg,m\n1,2\n", "'kg', on line 2"),
        ("a,b\n1,2\n\nc,d\n3,4\n", "'c', on line 4"),
        ("1,oops\n2,3\n4,5\n", "either a header or a row with the odd value 'oops'"),
        (",0,1\n7,1.5,2\n", "either a header or a row"),
        ("#DIV/0!,2\n1,2\n3,4\n", "odd value '#DIV/0!'"),
        ("Ann,?\nBob,2\nCy,3\n", r"odd value '\?'"),
        ("-,-\n1,2\n3,4\n", "odd value '-'"),
        ("country,2020\nA,3.5\nB,1.5\n", "either a header or a row"),
        ("Ann,1990,1995\nBob,,\n", "either a header or a row"),
        ("Ann,absent,\nBob,,2\nCy,,3\n", "odd value 'absent'"),
        ("t,a\nx,1\nt,a,b\ny,3,4\nz,5,6\n", "line 3 .* is a second header"),
        ("a,b\n1,2\n3\n", "line 3 .* has 1 field"),
        ('"Title\na,b\n1,2\n1,2\n', "a quote in the row on line 1"),
        pytest.param("# c\n" * 1200 + "a,b\n1,2\n", "no table of numbers", id="no table"),
        (",,\n,,\n", "no table of numbers"),
        ("x\n1 000\n2 500\n", "'1 000', on line 2"),
        ("x\n1,5\n2,25\n", "one number with a decimal comma"),
        ("a\tb\n1,234\t5\n", "'1,234', and nothing tells"),
        ("a;b\n1.234;5\n", "'1.234', and nothing tells"),
        ("a;b\n1,5;2,5\n1.234,5;3\n", "'1.234,5', on line 3"),
        ("a;b\n1,5;2,5\n1.5;3\n", "'1.5', on line 3"),
        ("\n \n", "is empty"),
    ],
)
def test_what_is_ambiguous_or_uneven_is_named(csv, content, cause):
    with pytest.raises(ValueError, match=cause):
        csv(content)


@pytest.mark.parametrize("rows", [None, (0, 9)])
@pytest.mark.parametrize("last", ["3,c", '3,"c'])
def test_a_quote_that_is_not_closed_swallows_no_row(csv, last, rows):
    with pytest.raises(ValueError, match="a quote in the row on line 3"):
        csv(f'n,t\n0,z\n1,"a\n2,b\n{last}\n', columns=["n"], rows=rows)


@pytest.mark.parametrize(
    ("content", "remark", "rows"),
    [
        ("a,b\n1,2\n,\n3,4\n", "line 3 .* has no value", 2),
        ("a,b\n,\n1,2\n", "line 2 .* has no value", 1),
        ("1;2\n;\n;\n", "line 2 .* has no value", 1),
        ("x\n1\n\n3\n", "line 3 .* has no value", 2),
        ("0,1\n0.5,2.0\n", "may be the header", 2),
        (",10,20\n0,1,2\n1,3,4\n", "may be the header", 3),
        ("lat,59.9\nlon,10.7\na,b,c\n" + "1,2,3\n" * 3, "line 2 .* is above the table", 3),
    ],
)
def test_a_row_that_may_be_meant_otherwise_gives_a_warning(csv, content, remark, rows):
    with pytest.warns(UserWarning, match=remark):
        assert len(csv(content)) == rows


def test_neither_the_columns_nor_the_rows_that_are_chosen_change_a_number(csv):
    with pytest.raises(ValueError, match=r"'1\.500', on line 2"):
        csv("w\tn\n1,5\t1.500\n2,5\t2.250\n", name="n")
    with pytest.raises(ValueError, match=r"'1\.500', on line 1103"):
        csv("a\tb\n" + "1\t2\n" * 1100 + "1,5\t2\n1.500\t2\n", rows=(-1, None))


LONG = 80_000


@pytest.mark.parametrize(
    ("odd", "outcome"),
    [
        (
            "1;oops",
            r"column 'b' .* is not numeric: its first odd value is 'oops', on line {line}\.",
        ),
        (f"1;{2**53 + 1}", "column 'b' .* integer that float64 would round.*line {line}"),
        ("1;2;3", "line {line} .* has 3 field"),
        ("1;1.234", "line {line} .* nothing tells"),
        ("1;2,5", 2.5),
        ("1;2.5", 2.5),
        ("1;", nan),
    ],
)
def test_an_odd_value_in_the_last_row_counts_as_one_in_the_first(csv, odd, outcome):
    for before in 0, LONG:
        content = (
            "a;b\n"
            + "1000000000000;2000000000000\n" * before
            + f"{odd}\n"
            + "1000000000000;2000000000000\n" * (LONG - before)
        )
        if isinstance(outcome, str):
            with pytest.raises(ValueError, match=outcome.format(line=before + 2)):
                csv(content)
        else:
            expected = np.tile([1e12, 2e12], (LONG + 1, 1))
            expected[before] = 1, outcome
            assert_same(csv(content), expected)


@pytest.mark.parametrize("packed", [bytes, lambda data: gzip.compress(data, 1)])
def test_quoted_line_breaks_are_safe_wherever_the_text_is_cut(csv, packed):
    content = "n,t\r\n" + "".join(f'{n},"1,a\r\n2,""b""\r\n3,c"\r\n' for n in range(110_000))
    for rows in None, slice(70_000, -5):
        values = csv(packed(content.encode()), name="n", rows=rows)
        assert_same(values, np.arange(110_000.0)[rows or slice(None)])


def test_what_pandas_saves_in_any_dialect_comes_back(csv):
    seeded, draws = python_random.Random(3), np.random.default_rng(3)
    for _ in range(120):
        shape = seeded.choice([1, 2, 5, 40]), seeded.choice([2, 3, 9])
        values = (draws.normal(size=shape) * 10 ** seeded.randrange(4)).round(
            seeded.choice([0, 1, 2, 9])
        )
        values[1:, 1:][draws.random(shape)[1:, 1:] < 0.2] = nan
        delimiter, mark = seeded.choice([",.", ";.", ";,", "\t.", "\t,", "|."])
        text = (
            pd.DataFrame(values)
            .add_prefix("c ")
            .to_csv(
                sep=delimiter,
                decimal=mark,
                index=False,
                header=seeded.random() < 0.7,
                quoting=seeded.choice([0, 1]),
                float_format=seeded.choice([None, "%.17g"]),
            )
        )
        assert np.array_equal(csv(text), values, equal_nan=True), text


def test_a_column_that_is_not_numeric_is_named_with_its_first_odd_value(csv, parquet):
    cause = (
        r"column 'city' of .* is not numeric.*odd value is 'Oslo'.*other columns are \['n', 'x'\]"
    )
    with pytest.raises(ValueError, match=cause):
        csv("n,city,x\n1,,2\n2,7,3\n3,Oslo,4\n4,Rome,5\n")
    table = {"n": [1, 2, 3], "city": [None, "7", "Oslo"], "x": [0.5, None, 2]}
    with pytest.raises(ValueError, match=cause):
        parquet(table)
    assert_same(parquet(table, columns=["x", "n", "x"])[1], np.array([nan, 2, nan]))
    for odd in pa.array([[1]]), pa.array([0], pa.timestamp("s")), pa.array([{"a": 1}]):
        with pytest.raises(ValueError, match=r"column 'odd' .* is not numeric"):
            parquet({"odd": odd})
    with pytest.raises(KeyError, match=r"no column 'City'. The nearest names are \['city'"):
        parquet(table, columns=["City"])
    with pytest.raises(IndexError, match="has 3 columns"):
        parquet(table, columns=[3])


def test_no_integer_is_rounded_unless_a_dtype_asks_for_that(csv, parquet):
    large = [1, 2**60, -(2**53) - 1]
    text = "id\n" + "\n".join(map(str, large))
    for read in (
        lambda **x: csv(text, **x),
        lambda **x: csv(text + ".0"[: 2 * bool(x)], **x),
        lambda **x: parquet({"id": large}, **x),
    ):
        with pytest.raises(ValueError, match=f"'id' .* float64 would round.*{large[2]}"):
            read()
        assert_same(read(dtype="int64")[:, 0], np.array(large))
        assert_same(read(dtype=float)[:, 0], np.array(large, float))
        assert_same(read(rows=(0, 2))[:, 0], np.array(large[:2], float))
        with pytest.raises(ValueError, match=f"int32 cannot hold.*{2**60}"):
            read(dtype="int32")
    for odd in 0.5, None:
        with pytest.raises(ValueError, match=r"int64 cannot hold.*in row 2"):
            parquet({"a": [1, 2, odd]}, dtype=int)
        with pytest.raises(ValueError, match=r"int64 cannot hold.*on line 3"):
            csv(f"a,b\n1,1\n{odd},1\n", dtype=int)
    with pytest.raises(ValueError, match=r"bool cannot hold.*'2'"):
        csv("a\n1\n2\n", dtype=bool)


def test_each_kind_of_number_in_parquet_is_read(parquet, tmp_path):
    table = {
        "flag": [True, None, False],
        "price": [decimal.Decimal("0.07"), None, decimal.Decimal("1234567.89")],
        "code": pa.array([3, None, 3], pa.uint8()).dictionary_encode(),
        "none": pa.nulls(3),
        "a.b": pa.array([0.5, None, 2], pa.float32()),
    }
    expected = np.array([[1, 0.07, 3, nan, 0.5], [nan] * 5, [0, 1234567.89, 3, nan, 2]])
    assert_same(parquet(table), expected)
    assert_same(parquet(table, name="a.b"), expected[:, 4].astype("f4"))
    frame = pd.DataFrame({"x": [1.0, 2.0, 4.0], "t": ["a", "b", "c"]}, index=[5, 9, 2])
    frame.to_parquet(tmp_path / "b.parquet")
    assert af.describe(tmp_path / "b.parquet") == {"x": ((3,), float), "t": ((3,), object)}


def test_a_long_row_group_and_a_few_columns_are_fetched_alone(ctx, tmp_path):
    values = random(1_700_000, 3)
    pq.write_table(
        pa.table(list(values.T), list("abc")), tmp_path / "a.parquet", 2**21, use_dictionary=False
    )
    with WebServer() as server:
        server.serve(tmp_path)
        assert_same(af.read(f"{server.url}/a.parquet", columns=["b"]), values[:, 1:2])
        assert server.bytes_served < 0.4 * values.nbytes


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_files_of_a_pattern_are_joined_by_their_columns_names(ctx, tmp_path, suffix):
    def save(name, columns):
        getattr(pd.DataFrame(columns), f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)

    save(1, {"a": [1], "b": [2]}), save(2, {"b": [4.5], "a": [3]})
    for rows in None, (0, 2):
        assert af.read(tmp_path / "*", rows=rows).tolist() == [[1, 2], [3, 4.5]]
    save(3, {"c": [0], "a": [5], "b": [6]})
    with pytest.raises(ValueError, match=rf"3.{suffix} has the columns \['c', 'a', 'b'\]"):
        af.read(tmp_path / "*")
    assert af.read(tmp_path / "*", columns=[0]).tolist() == [[1], [3], [5]]
    saved(tmp_path, "4a.npy", random(1, 1))
    with pytest.raises(ValueError, match=r"4a\.npy"):
        af.read(tmp_path / "*", columns=[0])
    with pytest.raises(IsADirectoryError, match="give a pattern"):
        af.read(tmp_path)


def test_files_without_headers_are_not_joined_out_of_line(ctx, tmp_path):
    (tmp_path / "1.csv").write_text("1,2,\n3,4,\n")
    (tmp_path / "2.csv").write_text(",5,6\n,7,8\n")
    with pytest.raises(ValueError, match="start in different columns"):
        af.read(tmp_path / "*.csv")
