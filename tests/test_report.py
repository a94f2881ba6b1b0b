"""The report as text, HTML, CSV, JSON, a log and a picture."""

import csv
import json
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from small_models import Transformer, gradients, settled
from torch import nn

import actnn

NAMES = ["=1+1", "@cmd", " -2", "<script>alert(1)</script>", r"$\nonsense$", 'a,"b";=c', "名前"]


@pytest.fixture
def report():
    model = nn.Sequential(OrderedDict((name, nn.Linear(64, 64)) for name in NAMES))
    actnn.compress(model)(torch.randn(256, 64)).sum().backward()
    return actnn.report(model)


def test_csv_has_every_row_and_no_formula(report, tmp_path):
    text = report.to_csv(tmp_path / "report.csv")
    with open(tmp_path / "report.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["module"] for row in rows] == [f"'{name}" for name in NAMES[:3]] + NAMES[3:]
    assert sum(int(row["bytes_after"]) for row in rows) == report.bytes_after
    assert rows[0]["shape"] == "256x64"
    assert text == report.to_csv()


def test_json_keeps_names_as_they_are(report, tmp_path):
    report.to_json(tmp_path / "report.json")
    data = json.loads((tmp_path / "report.json").read_text())
    assert [row["module"] for row in data["rows"]] == list(data["layers"]) == NAMES
    assert (data["bytes_after"], data["average_bits"], data["noise"]) == (
        report.bytes_after,
        4,
        None,
    )


def test_in_a_notebook_names_stay_text(report):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "br", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(NAMES) < set(texts)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_picture_shows_each_layer(report, tmp_path):
    pytest.importorskip("matplotlib")
    memory, widths = report.plot(tmp_path / "report.png").axes
    assert [label.get_text() for label in memory.get_yticklabels()] == NAMES
    before, after = (sum(bar.get_width() for bar in bars) * 2**20 for bars in memory.containers)
    assert (before, after) == (report.bytes_before, report.bytes_after)
    assert widths.collections[0].get_offsets()[:, 0].tolist() == [4] * len(NAMES)
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_deep_model_is_shown_by_kind_of_layer(tmp_path):
    report = actnn.report(settled(Transformer(depth=50), steps=1, size=2))
    assert len(report.rows) > 400
    assert len(str(report).splitlines()) <= 10
    assert len(report.table().splitlines()) < 30
    assert "blocks.*.mlp.*" in report.table()
    pytest.importorskip("matplotlib")
    assert len(report.plot(tmp_path / "deep.png").axes[0].get_yticks()) <= 48


def test_the_log_has_a_line_for_each_step(tmp_path):
    model, path = actnn.compress(Transformer(depth=1)), tmp_path / "steps.csv"
    for number in range(5):
        gradients(model, model.batch(number, 8 + number))
        actnn.report(model).log(path)
        if number == 2:  # as a spreadsheet saves it
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b'"', b"").rstrip())
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert [row["step"] for row in rows] == list("12345")
    assert (rows[0]["noise"], float(rows[-1]["noise"])) == ("", actnn.report(model).noise)
    assert int(rows[-1]["bytes_after"]) == actnn.report(model).bytes_after


def test_the_log_leaves_another_file_alone(report, tmp_path):
    (path := tmp_path / "notes.csv").write_text("loss,accuracy\n")
    with pytest.raises(ValueError, match="not a log of actnn's"):
        report.log(path)
    assert path.read_text() == "loss,accuracy\n"


@pytest.mark.parametrize(("batch", "is_told"), [(8, True), (8192, False)])
def test_someone_whose_memory_is_weights_is_told(batch, is_told):
    model = actnn.compress(
        nn.Sequential(
            nn.Linear(256, 256, bias=False).requires_grad_(False), nn.Linear(256, 256, bias=False)
        )
    )
    model(torch.randn(batch, 256))
    report = actnn.report(model)
    assert report.activation_share == pytest.approx(batch / (batch + 5 * 256))
    assert ("cannot help much" in " ".join(str(report).split())) == is_told
    assert actnn.compressor_of(model).report().activation_share is None


def test_the_table_fits_a_terminal_and_begins_with_the_largest():
    layers = nn.Linear(64, 64), nn.Linear(64, 512), nn.Softsign(), nn.Linear(512, 8)
    model = nn.Sequential(OrderedDict((f"{'long_' * 20}{at}", x) for at, x in enumerate(layers)))
    actnn.compress(model)(torch.randn(2, 2, 2, 2, 2, 2, 2, 2, 64))
    lines = actnn.report(model).table().splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[1].split()[0].endswith("long_2")


def test_a_backward_pass_inside_the_forward_pass():
    class Stepping(Transformer):
        def forward(self, tokens):
            loss = super().forward(tokens)
            loss.backward()
            return loss.detach()

    usual, stepping = (actnn.compress(kind(), bits=4) for kind in (Transformer, Stepping))
    for number in range(2):
        gradients(usual, usual.batch(number))
        stepping(usual.batch(number))
    expected, found = actnn.report(usual), actnn.report(stepping)
    assert found.totals() | {"noise": 0} == pytest.approx(expected.totals() | {"noise": 0})
    assert found.layers.keys() == expected.layers.keys()
