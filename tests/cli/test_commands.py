import io
import runpy
import signal
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import seg_uncertainty
from seg_uncertainty.cli import COMMANDS, main
from seg_uncertainty.core.errors import FilesFailedError, InputError, SegUncertaintyWarning

ROOT = Path(__file__).parents[2]


def test_help_imports_no_heavy_library():
    program = (
        "import sys\nfrom seg_uncertainty.cli import COMMANDS, main\n"
        "statuses = {main(['--help']), *(main([name, '--help']) for name in COMMANDS)}\n"
        "heavy = {'torch', 'cv2', 'matplotlib', 'numba'} & sys.modules.keys()\n"
        "sys.exit(f'{statuses} {heavy}' if heavy or statuses != {0} else 0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_shows_its_help(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")
    assert main([name, "--help"]) == 0
    shown = capsys.readouterr().out
    for option, field in COMMANDS[name].options.model_fields.items():
        assert len(field.description) > 10 and field.description in shown
        assert f"--{option.replace('_', '-')}" in shown or f"  {option.upper()}  " in shown


def test_help_survives_a_stdout_that_is_not_unicode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["train", "--help"]) == 0
    stdout.flush()
    assert b"--sigma-share" in stdout.buffer.getvalue()


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_is_told_what_it_waits_for(terminal, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert main(["heatmaps", str(tmp_path)]) == 1
    assert ("loading libraries..." in capsys.readouterr().err) == terminal


def test_version(capsys):
    assert main(["--version"]) == 0
    assert seg_uncertainty.__version__ in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "commands:"),
        (["predcit"], "start with one of demo, train, predict"),
        (["predict", "--checkpoint", "a", "--images", "b", "--output", "c"], "needs --out"),
        (["predict", "--masks", "a"], "not an option of predict, but of train, evaluate, calibrate"),
        (["train", "--images", "a", "--out", "c"], "needs --masks"),
        (["evaluate", "--checkpoint", "a", "--images", "b", "--out", "c"], "needs --masks"),
        (["predict", "--checkpoint", "a", "--images", "b", "--out", "c", "--samples", "0"], "--samples"),
        (
            ["predict", "--checkpoint", "a", "--images", "b", "--out", "c", "--map", "set_size"],
            "--calibration",
        ),
    ],
)
def test_wrong_usage(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def warn_twice():
    for _ in range(2):
        warnings.warn("mind this", SegUncertaintyWarning, stacklevel=1)
    return 0


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("work", "status", "message"),
    [
        (warn_twice, 0, "warning: mind this"),
        (lambda: fail(InputError("a\x1b[2J.png:\n  cut off")), 1, "error: a\\x1b[2J.png: cut off"),
        (lambda: fail(OSError(28, "No space", "a.png")), 1, "error: a.png: No space; free some disk space"),
        (lambda: signal.raise_signal(signal.SIGTERM), 130, "interrupted"),
        (lambda: fail(KeyboardInterrupt()), 130, "interrupted"),
    ],
)
def test_an_outcome_is_one_line_and_a_status(work, status, message, capsys, monkeypatch):
    monkeypatch.setitem(COMMANDS, "demo", replace(COMMANDS["demo"], run=lambda _: work()))
    handler = signal.getsignal(signal.SIGTERM)
    assert main(["demo"]) == status
    assert capsys.readouterr().err == f"{message}\n"
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(
    ("script", "arguments", "command"),
    [
        ("eval_epistemic", ["--checkpoint", "a", "--images", "b", "--out", "c"], "predict"),
        ("eval_epistemic", ["--checkpoint", "a", "--images", "b", "--masks", "m", "--out", "c"], "evaluate"),
        ("train", ["--images", "a", "--masks", "b", "--classes", "2", "--out", "c"], "train"),
        ("write_heatmaps", ["results"], "heatmaps"),
    ],
)
def test_a_script_runs_its_command(script, arguments, command, monkeypatch):
    ran = []

    def run(options):
        ran.append(type(options))
        raise FilesFailedError("1 of 2 images failed")

    monkeypatch.setitem(COMMANDS, command, replace(COMMANDS[command], run=run))
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit) as raised:
        runpy.run_path(str(ROOT / "tools" / f"{script}.py"), run_name="__main__")
    assert (ran, raised.value.code) == ([COMMANDS[command].options], 3)


@pytest.mark.parametrize("arguments", [[], ["--images", "a", "--steps", "3"]])
def test_the_mapping_script_goes_by_its_own_name(arguments, monkeypatch, capsys):
    script = str(ROOT / "tools" / "eval_epistemic.py")
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit):
        runpy.run_path(script, run_name="__main__")
    message = capsys.readouterr().err.partition("; see")[0]
    assert "eval_epistemic.py" in message and "evaluate" not in message


@pytest.mark.parametrize("script", ["eval_epistemic", "train", "write_heatmaps"])
def test_outside_the_environment_a_script_says_how_to_install(script):
    command = [sys.executable, "-I", "-S", ROOT / "tools" / f"{script}.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f'pip install --editable "{ROOT.resolve()}"' in line
