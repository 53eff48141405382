import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
import torch

import spenlib as sl
from spenlib import datasets
from spenlib.datasets import images


def test_the_mixture_matches_its_calibration(g):
    mixture = datasets.ConditionalMixture()
    x, y = mixture.sample(generator=g)
    assert sl.oracle_cost(mixture.means(x), y).item() == pytest.approx(0.0070, abs=2e-4)
    assert sl.oracle_cost(mixture.means(x).mean(1, True), y).item() == pytest.approx(0.04, abs=2e-3)
    assert ((y > 0) & (y < 1)).all(-1).float().mean() > 0.998


@pytest.fixture
def idx(tmp_path):
    folder = tmp_path / "my data"
    folder.mkdir()
    for name, shape in zip(images._FILES, [(12, 2, 3), (12,), (2, 2, 3), (2,)], strict=True):
        header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
        (folder / name).write_bytes(gzip.compress(header + bytes(range(torch.Size(shape).numel()))))
    return folder


@pytest.mark.parametrize("load", [datasets.load_mnist, datasets.load_fashion_mnist])
def test_a_folder_is_read_as_it_is(load, idx):
    train, validation, test = load(idx)
    assert train[0].shape == (11, 1, 2, 3)
    assert validation[1].tolist() == [11]
    assert (255 * test[0][1, 0]).round().tolist() == [[6, 7, 8], [9, 10, 11]]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-12], lambda b: b"", lambda b: gzip.compress(gzip.decompress(b)[:-1])]
)
def test_a_truncated_image_file_is_named(damage, idx):
    path = idx / images._FILES[0]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="train-images.* is truncated"):
        datasets.load_mnist(idx)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="needs the file train-images"):
        datasets.load_mnist(idx)


@pytest.fixture
def server(idx, tmp_path, monkeypatch):
    """Serves the files on loopback, after failing in each of the ways in `faults`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            match server.faults.pop(0) if server.faults else None:
                case None:
                    super().do_GET()
                case "cut" | "wrong" as fault:
                    self.send_response(200)
                    self.send_header("Content-Length", "99" if fault == "cut" else "3")
                    self.end_headers()
                    self.wfile.write(b"abc")
                case int(status):
                    self.send_error(status)

    hashes = [hashlib.md5((idx / name).read_bytes()).hexdigest() for name in images._FILES]
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=idx)
    ) as server:
        source = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(images._SOURCES, "mnist", (source, *hashes))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_is_retried_shown_and_cached(server, capsys):
    server.faults = [503, "cut", "wrong"]
    assert len(datasets.load_mnist().train[0]) == 11
    assert "100%" in capsys.readouterr().err
    server.faults = [500] * 99
    assert len(datasets.load_mnist().test[0]) == 2
    assert len(server.faults) == 99


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("hang up", ConnectionError, "4 tries .* Check the network"),
        (404, ConnectionError, "server refused .* 404"),
        ("wrong", ValueError, "wrong hash"),
    ],
)
def test_a_download_that_keeps_failing_names_the_cause(fault, error, message, server):
    server.faults = [fault] * 4
    with pytest.raises(error, match=message):
        datasets.load_mnist()
    assert len(datasets.load_mnist().train[0]) == 11


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(server, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(OSError, match="could not write"):
        datasets.load_mnist()
