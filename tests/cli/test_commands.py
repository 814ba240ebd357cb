import importlib.metadata
import re
import shlex
import subprocess
import sys

import pytest
import torch

import opwright as ow
from opwright.cli import main

USER_FILE = """\
import torch
import opwright as ow

@ow.op
def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha

def plain(x, scale, shift=None, *, negate=False):
    y = x * scale if shift is None else x * scale + shift
    return -y if negate else y

@ow.op
def branches(x):
    return x if x.sum() > 0 else -x

def pair(x):
    return x.sum(), x > 0

def typed(x, scale: "float | None" = None, dims: int | tuple[int, ...] = 0):
    return (x * (scale or 1)).sum(dims)

at_least = lambda x, least: x.clamp(least)
WEIGHT = torch.ones(1_000, requires_grad=True)
captures = lambda x: x * WEIGHT

def decay(x, gain=0.5):
    x.mul_(gain)

CACHE, POSITION = torch.zeros(3, 64), torch.zeros(1, dtype=torch.int64)
def append(row):
    CACHE[POSITION] = row.detach()
    POSITION.add_(1)
    return (CACHE * row).sum()

LIMIT = 3
if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command beside `ops.py`. Returns its output, or its error if `status` says that it fails."""
    (tmp_path / "ops.py").write_text(USER_FILE)
    (tmp_path / "syntax.py").write_text("def f(:\n")
    (tmp_path / "imports.py").write_text("\nimport no_such_module\n")
    (tmp_path / "exits.py").write_text("raise SystemExit(0)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        found, (out, err) = main(shlex.split(line)), capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


def rows(text):
    return {label: cells for label, *cells in (re.split(r"  +", line) for line in text.splitlines())}


def test_run_prints_inputs_outputs_and_gradients(cli):
    assert rows(cli("run cube 0.3 -2.7 1.2 -5")) == {
        "input": ["0.3", "-2.7", "1.2", "-5"],
        "output": ["0.027", "-19.683", "1.728", "-125"],
        "gradient": ["0.27", "21.87", "4.32", "75"],
    }


@pytest.mark.parametrize(
    "line",
    [
        "leaky_relu --alpha 0.1 0.3 -2.7",
        "--alpha 0.1 leaky_relu 0.3 -2.7",
        "leaky_relu 0.3 --device cpu -27e-1 --alpha=.1",
        "leaky_relu --alpha 0.1 --dtype double -- 0.3 -2.7",
        "leaky_relu --alpha 0.1 0.3, \N{MINUS SIGN}2.7",
    ],
)
def test_run_takes_options_anywhere(cli, line):
    found = rows(cli(f"run {line}"))
    assert (found["output"], found["gradient"]) == (["0.3", "-0.27"], ["1", "0.1"])


def test_every_spelling_of_a_negative_number_is_a_number(cli):
    assert rows(cli("run leaky_relu --alpha -1e1 -inf -1e3 -.5 -0"))["output"] == ["inf", "10000", "5", "-0"]


def test_run_keeps_every_digit_of_an_integer(cli):
    found = rows(cli("run ops.py:plain --scale 1 --dtype int64 9007199254740993"))
    assert (found["output"], found["gradient"]) == (["9007199254740993"], ["none"])


def test_run_takes_an_op_with_no_gradient(cli):
    found = rows(cli("run quantise_fpx --exponent-bits 2 --mantissa_bits 1 --rounding nearest 0.2"))
    assert (found["output"], found["gradient"]) == (["0.25"], ["none"])


def test_run_takes_a_plain_function_with_settings_or_several_outputs(cli):
    assert rows(cli("run ops.py:plain --scale 2 --shift none --negate true 3"))["output"] == ["-6"]
    found = rows(cli("run ops.py:pair 3 -1"))
    assert (found["output 0"], found["output 1"], found["gradient"]) == (["2"], ["True", "False"], ["1", "1"])


def test_a_file_imports_its_neighbours_from_any_folder(cli, tmp_path):
    (folder := tmp_path / "my ops").mkdir()
    (folder / "cli_test_neighbour.py").write_text("FACTOR = 7\n")
    source = "\ufefffrom cli_test_neighbour import FACTOR\r\nf = lambda x: FACTOR * x\r\n"  # as Notepad saves it
    (folder / "torch.py").write_bytes(source.encode())
    assert rows(cli("run 'my ops/torch.py:f' 2"))["output"] == ["14"]


def test_devices_lists_the_cpu(cli):
    assert re.match(rf"cpu .* bits, {torch.get_num_threads()} thread", cli("devices"))


@pytest.mark.parametrize("shape", ["6,40", "6x40", "'(6, 40)'", "'[6, 40]'"])
def test_explain_prints_what_the_method_returns(cli, shape):
    assert cli(f"explain rms_norm --shape {shape}") == ow.rms_norm.explain(torch.randn(6, 40)) + "\n"


def test_shapes_fill_the_parameters_that_settings_leave(cli):
    text = cli("explain ops.py:snake --shape 6,40 --shape '()':float32 --dtype bfloat16")
    assert "x bfloat16[6, 40], alpha float32[]" in text
    assert "shift[" in cli("explain ops.py:plain --shape 6 --scale 2.0 --shape 6")


@pytest.mark.parametrize("arguments", ["cube --shape 1000000,1000000", "ops.py:captures --shape 1_000_000_000,1000"])
def test_explain_allocates_nothing(cli, arguments):
    assert " float32[1000000" in cli(f"explain {arguments}")


def test_explain_describes_the_kernels_of_the_device(cli, device):
    x = torch.randn(6, 40, device=device)
    assert cli(f"explain rms_norm --shape 6,40 --device {device}") == ow.rms_norm.explain(x) + "\n"


def test_a_setting_may_be_whatever_its_annotation_allows(cli):
    assert rows(cli("run ops.py:typed --scale none --dims 0, 1 2"))["output"] == ["3"]
    assert rows(cli("run ops.py:typed --scale \N{MINUS SIGN}2 1 2"))["output"] == ["-6"]


def test_version(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"opwright {importlib.metadata.version('opwright')}\n"


def test_explain_prints_source(cli):
    assert "define " in cli("explain cube --shape 64 --source cpu")


@pytest.mark.parametrize(
    ("line", "passes"),
    [
        ("ops.py:snake --shape 6,40 --shape 40", ["forward", "forward + backward"]),
        ("cross_entropy --shape 40,6 --shape 40:int64", ["forward", "forward + backward"]),
        ("nearest_neighbour --shape 9,3 --shape 7,3", ["forward", "forward + backward"]),
        ("cube --shape 40 --dtype int32", ["forward"]),
        ("quantise_fpx --shape 40 --exponent_bits 4 --mantissa_bits 3", ["forward"]),
    ],
)
def test_bench_times_the_passes_that_the_op_has(cli, line, passes):
    table = rows(cli(f"bench {line} --rounds 1").partition("\n\n")[2])
    assert table.pop("") == ["Opwright", "eager", "speed-up"]
    assert list(table) == passes


def test_bench_gives_compile_time_and_measures_peak_memory(cli):
    text = cli("bench cube --shape 500,1000 --rounds 1")
    assert re.search(r"compile time, forward: Opwright [\d.]+ s\ncompile time, forward \+ backward: Opwright", text)
    assert "peak memory, forward: Opwright 2 MB, eager" in text
    assert "peak memory, forward + backward: Opwright 4 MB, eager" in text


def test_the_eager_side_of_bench_runs_no_kernels_even_for_inner_ops(cli, monkeypatch):
    from opwright.cli.timing import Contender

    seconds, launched = Contender.seconds, {"Opwright": 0, "eager": 0}

    def counted(contender, calls):
        before, result = ow.cache_info().launches, seconds(contender, calls)
        launched[contender.name] += ow.cache_info().launches - before
        return result

    monkeypatch.setattr(Contender, "seconds", counted)
    cli("bench quantise_fpx_ste --shape 40 --exponent_bits 4 --mantissa_bits 3 --rounds 1")
    assert launched["Opwright"] and not launched["eager"]


def test_bench_refuses_to_time_eager_mode_as_ours(cli, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")
    assert "Unset it" in cli("bench cube --shape 4", status=2)


@pytest.mark.slow
def test_bench_adds_torch_compile(cli):
    assert "torch.compile" in cli("bench ops.py:snake --shape 6,40 --shape 40 --compile --rounds 1")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("fly", 2, "invalid choice"),
        ("devices cpu", 2, "unexpected argument 'cpu'"),
        ("run", 2, "name an op"),
        ("run cube", 2, "give some numbers"),
        ("run cub 1", 2, "no op 'cub'.*cube"),
        ("run check 1", 2, "no op 'check'"),
        ("run cube 1,5", 2, "'1,5' is not a number"),
        ("run cube 1 --device cuda", 2, "no back end for the device 'cuda'"),
        ("run cube 1 --dtype complex64", 2, "not one of float32"),
        ("run cube 1.5 --dtype int32", 2, "int32 cannot hold 1.5"),
        ("run cube 300 --dtype uint8", 2, "uint8 cannot hold 300"),
        ("run cube nan --dtype int8", 2, "int8 cannot hold nan"),
        ("run leaky_relu 1 --alpha", 2, "--alpha.*give it a value"),
        ("run leaky_relu 1 --alpha 0,1", 2, "--alpha takes a number"),
        ("run leaky_relu 1 --alpha high", 2, "--alpha takes a number"),
        ("run leaky_relu 1 --slope 2", 2, r"leaky_relu\(x, alpha\).*'slope'"),
        ("run swiglu 1", 2, "missing.*'b'"),
        ("run quantise_fpx 1 --exponent_bits 9 --mantissa_bits 1", 1, "exponent_bits=9"),
        ("explain cube", 2, "missing.*'x'.*--shape"),
        ("explain cube --shape 4 --shape 4", 2, "too many"),
        ("explain cube --shape 4 5", 2, "unexpected argument '5'"),
        ("explain cube --shape 4,,5", 2, "not a shape"),
        ("explain cube --shape -4", 2, "not a shape"),
        ("explain ops.py --shape 4", 2, "ops.py:name"),
        ("explain absent.py:f --shape 4", 2, "no file .*absent.py"),
        ("explain ops.py:snail --shape 4", 2, "no 'snail'.*branches, snake"),
        ("explain ops.py:LIMIT --shape 4", 2, "not an op or a function"),
        ("explain syntax.py:f --shape 4", 1, "SyntaxError.*line 1"),
        ("explain imports.py:f --shape 4", 1, "imports.py:2: ModuleNotFoundError"),
        ("explain exits.py:f --shape 4", 1, "exits.py:1: SystemExit"),
        ("explain ops.py:branches --shape 4", 1, "ops.py:14.*torch.where"),
        ("bench ops.py:snake --shape 4 --shape 5", 1, "ops.py:6: RuntimeError"),
        ("bench cube --shape 4 --rounds 0", 2, "positive"),
        ("--verison", 2, "command comes first.*'--verison'"),
        ("--device cpu run cube 1", 2, "command comes first"),
        ("run ~nobody_here/x.py:f 1", 2, "no file .*nobody_here"),
        pytest.param(f"run {'x' * 300}.py:f 1", 2, "xxx.py", id="a long name"),
        ("run .:f 1", 2, "is a folder"),
        ("run ops.py/x.py:f 1", 2, "no file"),
        ("run ops.py: 1", 2, "defines no ''"),
        ("run leaky_relu --alpha abc 1", 2, "--alpha takes a number"),
        ("run leaky_relu --alpha none 1", 2, "--alpha must be a number"),
        ("run leaky_relu --alpha [1] 1", 2, "--alpha must be a number"),
        ("run ops.py:snake --alpha abc 1", 2, "--alpha must be a number.*'abc'"),
        ("run ops.py:snake --alpha 0,1 1", 2, "--alpha must be a number"),
        ("explain ops.py:snake --alpha none --shape 4", 2, "--alpha must be a number"),
        ("run ops.py:plain --scale 2 --shift abc 1", 2, "--shift must be a number"),
        ("run ops.py:at_least --least abc 1", 1, "--least got the text 'abc'.*must be a number.*clamp"),
        ("run leaky_relu --alpha --dtype float64 1", 2, "--alpha.*give it a value"),
        ("run ops.py:typed --scale abc 1", 2, "--scale takes a number"),
        ("run rms_norm --weight abc 1", 2, "--weight takes a number"),
        ("explain gaussian_kernel_product --shape 4,2 --shape 4,2 --shape 4 --sigma wide", 2, "--sigma takes a number"),
        ("run ops.py:plain --scale 2 --negate no 1", 2, "--negate takes true or false"),
        ("run quantise_fpx 1 --exponent_bits 4 --mantissa_bits 3 --bwd off", 2, "--bwd takes true or false"),
        ("run ops.py:plain --scale 1,000 1", 2, "ambiguous"),
        ("run leaky_relu -alpha 0.1 1", 2, "written --alpha VALUE"),
        ("run leaky_relu alpha=0.1 1", 2, "written --alpha VALUE"),
        ("explain cube \N{EM DASH}shape 4", 2, "written --shape VALUE"),
        ("explain cube --shape 1,000,000", 2, "ambiguous.*1000000"),
        ("bench cube --shape 64x1,024:int8", 2, "ambiguous"),
        ("explain cube --shape 99999999999999999999", 2, "too large"),
        ("explain cube --shape 0,4294967296,4294967296", 2, "too large"),
        ("bench cube --shape 100000000,100000000", 2, "GiB do not fit in memory"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(cli, line, status, message):
    assert re.fullmatch(f"opwright: error: .*{message}.*\n", cli(line, status))


@pytest.mark.parametrize("command", ["", "run", "devices", "explain", "bench", "selftest"])
def test_help(cli, command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(f"{command} --help")
    assert capsys.readouterr().out.startswith(f"usage: opwright {command}")


def test_the_package_runs_as_a_module_and_passes_on_the_status():
    done = subprocess.run([sys.executable, "-m", "opwright", "run", "cube"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_a_gpu_without_a_back_end_is_listed_as_such_and_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A card")
    monkeypatch.delenv("OPWRIGHT_CUDA", raising=False)
    assert not main(["devices"])
    assert "cuda:0  A card: not available (it" in capsys.readouterr().out
    assert main(["bench", "cube", "--shape", "9", "--device", "cuda"]) == 2


def test_an_op_that_updates_its_argument_is_run_and_timed(cli):
    rows = [line.split() for line in cli("run ops.py:decay 4 -1").splitlines()]
    assert rows == [["input", "4", "-1"], ["updated", "2", "-0.5"], ["gradient", "0.5", "0.5"]]
    assert "forward" in cli("bench ops.py:decay --shape 64 --rounds 1")


@pytest.mark.parametrize("command", ["bench --rounds 1", "tune --seconds 1"])
def test_captured_tensors_are_left_as_they_were(cli, command, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert "backward" in cli(f"{command} ops.py:append --shape 64")
    module = sys.modules["_opwright_user_file"]
    assert not module.CACHE.any() and not module.POSITION.any()
