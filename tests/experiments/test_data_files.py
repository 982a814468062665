"""A `data.csv` is read right, or refused by name, however a spreadsheet has saved it."""

import random

import pytest

from offpath.base.errors import UsageError
from offpath.results import datafile
from offpath.results.columns import Columns

COLUMNS = Columns(["series"], ["rps", "ms"])
KNOWN = ["series", "repeat", "rps", "ms"]
ROWS = [
    {"series": "a", "repeat": 0, "rps": 44700, "ms": 0.125},
    {"series": "b", "repeat": 0, "rps": 1234567, "ms": 1234.5},
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "data.csv").write_bytes(text.encode())
        return datafile.read(tmp_path / "data.csv", KNOWN, columns=COLUMNS)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "series;repeat;rps;ms\na;0;44700;0,125\nb;0;1234567;1234,5\n",
        "series;repeat;rps;ms\na;0;44.700;0,125\nb;0;1.234.567;1.234,5\n",
        "series;repeat;rps;ms\na;0;44\u202f700;0,125\nb;0;1\u00a0234\u00a0567;1 234,5\n",
        "series;repeat;rps;ms\na;0;44'700;0.125\nb;0;1'234'567;1'234.5\n",
        'series,repeat,rps,ms\na,0,"44,700",0.125\nb,0,"1,234,567","1,234.5"\n',
        'series,repeat,rps,ms\na,0,44700,"0,125"\nb,0,1234567,"1234,5"\n',
        "series, repeat, rps, ms\na, 0, 44700, 0.125\nb, 0, 1234567, 1234.5\n",
        "series\trepeat\trps\tms\ra\t0\t4,47E+04\t1,25E-01\rb\t0\t1234567\t1234,5\r",
        "\ufeffsep=;\r\nMy run;;;;\r\n;;;;\r\nSeries; Repeat ;RPS;ms;\r\na;0;44700;0,125;\r\n"
        "b;0;1234567;1234,5;\r\n;;;;\r\n",
    ],
)
def test_each_country_s_numbers_are_read(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a;0;44.700;12\n", r"data.csv:2: `44.700` may mean 44.7 or 44700"),
        ("a;0;44,700;12\n", r"`44,700` may mean 44700 or 44.7"),
        ("a;0;44.700;0.125\n", r"`44.700` may mean"),
        ("a;0;0,5;1\nb;0;0.5;1\n", r"both .* `0,5` on line 2 and `0.5` on line 3"),
        ("a;0;12. Mai;1\n", r"data.csv:2: `rps` should be a number, and is `12. Mai`"),
        ("a;0;####;1\n", "`rps` should be a number"),
        ("-;-;1/s;ms\na;0;1;1\n", "data.csv:2: `repeat` should be a number"),
        ("a;0;1\n", "has 3 cells under 4 headings"),
        ("", "has no samples"),
        (";;;\n\n", "has no samples"),
    ],
)
def test_what_is_unclear_is_refused_by_name(read, rows, cause):
    with pytest.raises(UsageError, match=cause):
        read(f"series;repeat;rps;ms\n{rows}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no samples"),
        ("series,repeat,rps\na,0,1\n", "has lost its column `ms`"),
        ("series,repeat,rps,ms,rps\na,0,1,1,2\n", "two columns named `rps`"),
    ],
)
def test_a_file_that_has_lost_its_shape_is_refused(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


@pytest.mark.parametrize("name", ["1,2", "1,000", "1 000", "1'000"])
def test_a_name_that_format_1_stored_bare_stays_a_name(read, name):
    [sample] = read(f'series,repeat,rps,ms\n"{name}",0,12.345,0.5\n')
    assert sample == {"series": name, "repeat": 0, "rps": 12.345, "ms": 0.5}


def test_whatever_is_recorded_is_read_back(tmp_path):
    draw = random.Random(1)
    for _ in range(300):
        rows = [
            {
                "series": "".join(draw.choices("01.,;'=e \"\n\u2028-a", k=draw.randint(1, 6))),
                "repeat": repeat,
                "rps": float(
                    f"{draw.choice([-1, 1]) * 10 ** draw.uniform(-9, 9):.{draw.randint(1, 6)}g}"
                ),
                "ms": draw.randrange(10**12),
            }
            for repeat in range(draw.randint(1, 3))
        ]
        datafile.record(tmp_path / "data.csv", rows)
        assert datafile.read(tmp_path / "data.csv", KNOWN, columns=COLUMNS) == rows
