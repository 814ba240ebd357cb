"""The examples, on small made-up data. Downloads go to a server on loopback."""

import gzip
import hashlib
import http.server
import importlib
import re
import struct
import sys
import threading
from pathlib import Path

import pytest
import torch

import opwright as ow

EXAMPLES = Path(__file__).parents[1] / "examples"
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(tensor):
    return (
        bytes([0, 0, 8, tensor.ndim]) + struct.pack(f">{tensor.ndim}I", *tensor.shape) + tensor.byte().numpy().tobytes()
    )


def made_up_files():
    """An image's class is where its bright band is."""
    files = {}
    for prefix, count in ("train", 200), ("t10k", 30):
        labels = torch.arange(count) % 10
        images = (torch.arange(28) // 2 - 2 == labels[:, None])[:, :, None].expand(-1, -1, 28) * 255
        files |= {f"{prefix}-images-idx3-ubyte": idx(images), f"{prefix}-labels-idx1-ubyte": idx(labels)}
    return files


FILES = made_up_files()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def data(example, monkeypatch, tmp_path):
    """The data module, with no mirrors, no installed copy, and a cache of its own."""
    module = example("fashion_mnist_data")
    monkeypatch.setattr(module, "MIRRORS", ())
    monkeypatch.setattr(module, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setattr(module, "SHA256", {name: hashlib.sha256(raw).hexdigest() for name, raw in FILES.items()})
    monkeypatch.setattr(module.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    return module


@pytest.fixture
def serve(data, monkeypatch):
    """`serve("absent", "good")` makes one mirror for each behaviour, and returns the list of requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            behaviour, name = self.path.removesuffix(".gz").strip("/").split("/")
            if behaviour == "absent":
                return self.send_error(404)
            whole = gzip.compress(FILES[name] + b"!" * (behaviour == "altered"))
            self.send_response(200)
            self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(whole[: len(whole) // 2] if behaviour == "cut" else whole)

        def log_message(self, *args):
            pass

    def mirrors(*behaviours):
        monkeypatch.setattr(data, "MIRRORS", [f"http://127.0.0.1:{server.server_port}/{b}/" for b in behaviours])
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield mirrors
        server.shutdown()


def write(folder, rename=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, raw in FILES.items():
        (folder / rename(name)).write_bytes(pack(raw))
    return folder


def assert_loaded(splits):
    for (images, labels), count in zip(splits, (200, 30), strict=True):
        assert images.shape == (count, 1, 28, 28) and images.dtype is torch.float32
        assert labels.tolist() == [n % 10 for n in range(count)]
        assert torch.equal(images[:, 0, :, 0].argmax(1), 2 * labels + 4)


@pytest.mark.parametrize(
    ("place", "rename", "pack"),
    [
        ("", str, bytes),
        ("", "{}.gz".format, gzip.compress),
        ("", "{}.gz".format, bytes),
        ("", str, gzip.compress),
        ("", lambda name: name.replace("-idx", ".idx"), bytes),
        ("FashionMNIST/raw", str, bytes),
    ],
    ids=["plain", "gzip", "unpacked by a browser", "gzip without a suffix", "dotted", "torchvision"],
)
def test_files_are_read_however_they_were_saved(data, tmp_path, place, rename, pack):
    write(tmp_path / place, rename, pack)
    assert_loaded(data.load(tmp_path))


def test_an_installed_copy_needs_no_download(data):
    write(data.DEBIAN_FOLDER)
    assert_loaded(data.load())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, b"", "does not begin"),
        (IMAGES, b"<html>Please sign in to the network</html>", "does not begin"),
        (IMAGES, FILES[LABELS], "does not begin"),
        (IMAGES, FILES[IMAGES][:-1], "promises 156,800 bytes of data, but it has 156,799"),
        (IMAGES, gzip.compress(FILES[IMAGES])[:-20], "damaged"),
        (IMAGES, gzip.compress(FILES[IMAGES])[:-8] + bytes(8), "damaged: CRC"),
        (IMAGES, gzip.compress(b"")[:10] + b"\xff" * 40, "damaged"),
        (IMAGES, idx(torch.zeros(200, 32, 32)), "32 x 32"),
        (LABELS, idx(torch.zeros(0)), "empty"),
        (LABELS, idx(torch.zeros(199)), "199 labels"),
        (LABELS, idx(torch.full((200,), 10)), "label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(data, tmp_path, name, content, message):
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(data.DataError, match=f"{name}.*{message}"):
        data.load(tmp_path)


def test_files_are_downloaded_once_from_the_first_mirror_that_works(data, serve):
    requests = serve("absent", "cut", "altered", "good", "absent")
    assert_loaded(data.load())
    assert_loaded(data.load())
    assert len(requests) == 4 * len(FILES)


def test_only_missing_files_are_downloaded(data, serve, tmp_path):
    requests = serve("good")
    (write(tmp_path) / LABELS).unlink()
    assert_loaded(data.load(tmp_path))
    assert requests == [f"/good/{LABELS}.gz"]
    assert {path.name for path in tmp_path.iterdir()} == {*FILES, f"{LABELS}.gz"} - {LABELS}


@pytest.mark.parametrize(("behaviour", "message"), [("absent", "404"), ("cut", "ended"), ("altered", "checksum")])
def test_a_failed_download_leaves_nothing_behind(data, serve, tmp_path, behaviour, message):
    serve(behaviour)
    with pytest.raises(data.DataError, match=f"{message}.*--data"):
        data.load(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_written_is_named(data, serve, tmp_path):
    serve("good")
    (tmp_path / "file").touch()
    with pytest.raises(data.DataError, match="cannot be written"):
        data.load(tmp_path / "file" / "below")


def accuracies(output):
    return [float(number) for number in re.findall(r"test accuracy ([\d.]+)%", output)]


def test_fashion_mnist_learns_with_compiled_kernels(example, data, tmp_path, capsys):
    before = ow.cache_info().launches
    example("fashion_mnist").main(["--data", str(write(tmp_path)), "--epochs", "2", "--device", "cpu"])
    assert accuracies(capsys.readouterr().out)[1] >= 90
    assert ow.cache_info().launches - before == 2 * (4 * 6 + 3)  # each epoch has four steps, and one batch of tests


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["--epochs", "0"], "at least 1"), (["--device", "abacus"], "'abacus'"), (["--data", __file__], "not a folder")],
)
def test_fashion_mnist_explains_a_mistake(example, data, capsys, argv, message):
    with pytest.raises(SystemExit) as stop:
        example("fashion_mnist").main(argv)
    assert stop.value.code and message in f"{stop.value}{capsys.readouterr().err}"


@pytest.mark.slow
def test_fashion_mnist_reaches_89_percent(example, monkeypatch, capsys):
    module = example("fashion_mnist_data")
    if not module.DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    monkeypatch.setattr(module, "MIRRORS", ())
    example("fashion_mnist").main([])
    assert accuracies(capsys.readouterr().out)[2] >= 89


def test_the_quickstart_compiles_checks_explains_and_times(example, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setenv("PATH", "")  # no C compiler
    quickstart = example("quickstart")
    monkeypatch.setattr(quickstart, "ROUNDS", 1)
    quickstart.main()
    output = capsys.readouterr().out
    assert output.count("matches") == 3 and "saved for backward" in output and "speed-up" in output


def test_only_the_straight_through_estimator_learns(example, tmp_path, capsys):
    example("straight_through_estimator").main(["--steps", "300", "--output", str(tmp_path / "plot.png")])
    plain, through = re.findall(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out)
    assert plain[0] == plain[1] and float(through[1]) < float(through[0]) / 5
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_a_small_mamba_learns_as_it_does_in_eager_pytorch(example, tmp_path, capsys):
    example("mamba").main(["--quick", "--output", str(tmp_path / "plot.png")])
    ours, eager = ([*map(float, pair)] for pair in re.findall(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out))
    assert ours == pytest.approx(eager, abs=0.02) and ours[1] < 0.7 * ours[0]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
