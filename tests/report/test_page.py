import base64
import csv
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest

from bitforbit import report

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7*7 }}&amp;'


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page.html().decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def page_of(text):
    blocks = [
        report.Text(text),
        report.Facts({text: text}),
        report.Table([text], [[text]], text),
        report.Picture(b"picture", text),
    ]
    return report.Page(text, text, {text: text}, [report.Section(text, blocks)])


def plot_of(name):
    with report.figure(3, 2) as figure:
        axes = figure.subplots()
        axes.barh([report.label(name)], [1])
        axes.set_title(report.label(name))
        return report.png(figure)


def test_hostile_text_is_shown_as_written_and_adds_no_markup():
    hostile, tame = Parsed(page_of(HOSTILE)), Parsed(page_of("tame"))
    assert [(tag, list(attrs)) for tag, attrs in hostile.tags] == [
        (tag, list(attrs)) for tag, attrs in tame.tags
    ]
    assert hostile.texts.count(HOSTILE) == tame.texts.count("tame") >= 12


def test_a_name_cannot_reverse_the_text_around_it():
    assert "gnp\\u202e.exe" in Parsed(page_of("gnp\u202e.exe")).texts


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/jane/data/cells.csv", "cells.csv"),
        ("from /home/jane/data/ and /srv/b.csv, 3 rows", "from data/ and b.csv, 3 rows"),
        ('cells = ["@/home/jane/a.txt","/home/jane/b.txt"]', 'cells = ["@a.txt","b.txt"]'),
        ("--rates=/home/jane/r.csv (/home/jane/x.py:12)", "--rates=r.csv (x.py:12)"),
        (r"C:\Users\jane\a.csv and 'D:\\jane\\b.csv'", "a.csv and 'b.csv'"),
        (r"\\server\jane\a.csv file:///home/jane/b", "a.csv b"),
        ("HERE/a b.csv at 5 spikes/s", "a b.csv at 5 spikes/s"),
        ("https://example.org/a/b, runs/a/b, a / b / c, R1/R6, /tf, type=/DN.*/", None),
    ],
)
def test_a_page_shows_only_the_name_of_a_path(text, shown, tmp_path):
    (folder := tmp_path / "Jane O'Doe, PhD" / "my data").mkdir(parents=True)
    assert Parsed(page_of(text.replace("HERE", str(folder)))).texts.count(shown or text) >= 12


def test_a_picture_is_embedded_unchanged():
    for png in plot_of("cell"), base64.b64decode("/ab/cd/e+/ab/cd/"):
        page = report.Page("", sections=[report.Section("", [report.Picture(png, "")])])
        assert base64.b64encode(png) in page.html()


def test_a_page_loads_nothing():
    parsed = Parsed(page_of("tame"))
    addresses = [attrs[key] for _, attrs in parsed.tags for key in ("src", "href") if key in attrs]
    assert addresses == ["data:image/png;base64," + base64.b64encode(b"picture").decode()]
    assert not any(word in "".join(parsed.texts) for word in ("url(", "@import"))


def test_numbers_are_rounded_for_reading():
    row = [np.int64(1234567), 0.123456, np.float32(1234.5678), float("nan"), True, None]
    page = report.Page("", sections=[report.Section("", [report.Table([""] * len(row), [row])])])
    shown = [text for text in Parsed(page).texts if text.strip()]
    assert shown[-5:-1] == ["1,234,567", "0.123", "1,235", "yes"]


def test_a_path_that_is_not_unicode_can_be_shown():
    assert rb"caf\udce9" in report.Page("caf\udce9").html()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [r"$\nosuchcommand{$", "神经元", "a\x00b\nc", "long " * 500])
def test_any_name_can_be_plotted(name):
    assert plot_of(name).startswith(b"\x89PNG")


def test_plots_neither_follow_nor_change_the_users_settings():
    usual = plot_of("cell")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert plot_of("cell") == usual
        assert matplotlib.rcParams["font.size"] == 30


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_text_becomes_a_formula(tmp_path, delimiter):
    names = ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", " =1", "a;=1", 'a;"=1', "a\t=1", "a\n=1", "a,=1"]
    report.write_csv(tmp_path / "t.csv", ["id", "=name"], enumerate(names))
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell.strip() for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert len(cells) > len(names)
    assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == []


def test_numbers_and_ordinary_names_pass_unchanged(tmp_path):
    report.write_csv(tmp_path / "t.csv", ["a"] * 5, [[-1.5, 2**62 + 1, "R1-6, é", None, float("nan")]])
    assert (tmp_path / "t.csv").read_text("utf-8-sig").splitlines()[1] == f'-1.5,{2**62 + 1},"R1-6, é",,'


@pytest.mark.parametrize("values", [[0.11, 0.13], [1e-9, 1e3]])
def test_a_logarithmic_axis_shows_plain_numbers(values):
    with report.figure() as drawn:
        axes = drawn.subplots()
        axes.semilogy(values)
        report.png(drawn)
        labels = [label.get_text() for label in axes.get_yticklabels(which="both")]
    assert len([float(label.replace("\N{MINUS SIGN}", "-")) for label in labels if label]) >= 3
