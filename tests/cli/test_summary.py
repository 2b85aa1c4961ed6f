import io
import re
from pathlib import Path

import pytest
import tensorflow as tf

from commands import convert, demo, ops, read_report, refusal, run, save_dense, save_graph
from flow2onnx.cli import terminal

HOSTILE = "[red]x[/red]\x1b[2J\x9b\u202e\nverified: yes"
SPELLED_OUT = r"[red]x[/red]\x1b[2J\x9b\u202e\nverified: yes"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_summary():
    lines = convert(demo()).splitlines()
    assert re.fullmatch(r"wrote out\.onnx \(\d\.\d kB, opset 18\) in \d+\.\d s", lines[0])
    assert lines[1:3] == [
        "  inputs      image: float32[batch, height, width, 3]",
        "  outputs     scores: float32[batch, height*width, 4]",
    ]
    assert lines[3].startswith(f"  nodes       {len(ops())} (3 Conv, ")
    assert lines[4] == f"  transposes  {ops().count('Transpose')} left"
    assert lines[-1] == "not verified: --no-verify was given; the file loads in onnxruntime"


@pytest.mark.parametrize("flag", ["--inputs-as-nchw", "--outputs-as-nchw"])
def test_the_advice_on_transposes_holds(flag):
    names, count = re.search(rf"{flag} (\S+) would remove (\d+)", convert(demo())).groups()
    before = ops().count("Transpose")
    assert flag not in convert(demo(), flag, names)
    assert ops().count("Transpose") == before - int(count)


@pytest.mark.parametrize("flag", ["--verbose", "-v", "--debug"])
def test_verbose_explains_each_transpose(flag):
    assert "stays between" not in convert(demo())
    summary = convert(demo(), flag)
    assert summary.count("stays between") == ops().count("Transpose") > 0
    assert "stays between the input image and Conv" in summary


def test_verbose_says_why_a_fusion_was_declined():
    model = save_graph(lambda x: tf.multiply(0.5 * x, 1 + tf.math.erf(x * 0.7), name="almost"), x=[2, 3])
    assert "declined" not in convert(model)
    assert "almost': the constants around Erf are not Gelu's" in convert(model, "--verbose")


def test_many_inputs_are_folded_unless_verbose():
    model = save_graph(lambda *xs: tf.stack(xs), **{f"x{i}": [] for i in range(15)})
    assert "xN:0: float32[] for N = 0 to 14" in convert(model)
    assert convert(model, "-v").count("float32[]") == 15


def test_the_report_holds_what_the_summary_shows():
    summary = convert(demo(), "--report", "report.json", "--target", "rs4", "--verbose")
    report = read_report()
    assert list(report) == [
        *("flow2onnx_report", "exit_code", "error", "obstacles", "seconds", "versions"),
        *("source", "result", "options", "notes", "verification", "precision", "test_data"),
        *("precision_survey", "tokenizer", "generation", "signatures"),
    ]
    assert (report["flow2onnx_report"], report["exit_code"], report["error"]) == (1, 0, None)
    assert report["source"]["format"] == "saved_model"
    assert str(demo() / "saved_model.pb") in report["source"]["files"]
    result = report["result"]
    assert result["files"] == ["out.onnx"]
    assert result["size"] == Path("out.onnx").stat().st_size
    assert result["inputs"] == [
        {"name": "image", "dtype": "float32", "shape": ["batch", "height", "width", 3]}
    ]
    assert (result["nodes"], result["transposes"]) == (len(ops()), ops().count("Transpose"))
    assert report["verification"]["status"] == "not verified"
    sentences = [*report["notes"], *result["layout"]["advice"], *result["layout"]["explanations"]]
    assert len(sentences) == 5 and all(sentence in summary for sentence in sentences)


def test_a_failure_replaces_an_earlier_report():
    convert(save_dense(), "--report", "report.json")
    assert run("missing.pb", "--report", "report.json").code == 1
    report = read_report()
    assert report["exit_code"] == 1 and "missing.pb" in report["error"] and "verification" not in report


def test_a_failure_replaces_no_other_file():
    Path("notes.json").write_text("mine")
    refusal("missing.pb", "--report", "notes.json", code=1)
    assert Path("notes.json").read_text() == "mine"


def test_a_fault_of_ours_has_its_own_exit_code_and_a_traceback_on_request():
    Path("broken.py").write_text(
        "import flow2onnx\nflow2onnx.tf_op('Relu', replace=True)(lambda b, x: 1 / 0)"
    )
    words = [save_dense(), "--plugin", "broken.py", "--no-verify"]
    ended = run(*words)
    assert ended.code == 5 and "broken.<lambda> failed on Relu 'hidden'" in ended.err
    assert "Traceback" not in ended.err and "Traceback" in run(*words, "--verbose").err


@pytest.fixture
def hostile_model():
    graph = tf.compat.v1.GraphDef.FromString(Path(save_graph(tf.abs, x=[2])).read_bytes())
    graph.node[0].name = graph.node[1].input[0] = HOSTILE.replace(":", "")
    Path("model.pb").write_bytes(graph.SerializeToString())
    return "model.pb"


def test_names_from_a_model_stay_text(hostile_model):
    shown = [
        convert(hostile_model, "--report", "report.json"),
        refusal(hostile_model, "--no-verify", "--inputs-as-nchw", "other"),
        run(hostile_model, "--no-verify", "--inputs-as-nchw", "other", "--verbose").err,
    ]
    for text in shown:
        assert r"[red]x[/red]\x1b[2J\x9b\u202e" in text
        assert all(line.isprintable() for line in text.split("\n"))
    assert not any(line.startswith("verified") for text in shown for line in text.split("\n"))
    assert read_report()["result"]["inputs"][0]["name"] == HOSTILE.replace(":", "") + ":0"


def test_a_terminal_gets_colour_from_us_alone(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Terminal()
    terminal.show([terminal.Line("note: ", HOSTILE, "bold")], screen)
    assert screen.getvalue() == f"\x1b[1mnote: \x1b[0m{SPELLED_OUT}\n"


def test_a_terminal_shows_progress(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout", screen := Terminal())
    with terminal.progress() as progress:
        progress("translating")
    assert "translating" in screen.getvalue()
