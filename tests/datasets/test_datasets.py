import functools
import gzip
import hashlib
import http.server
import socket
import struct
import threading

import pytest
import torch

import spenlib as sl
from spenlib import datasets
from spenlib.datasets import images, pedestrians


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


def test_downloads_are_checked_and_cached(idx, tmp_path, monkeypatch):
    def point_at(port, hashes):
        monkeypatch.setitem(images._SOURCES, "mnist", (f"http://127.0.0.1:{port}/", *hashes))

    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hashes = [hashlib.md5((idx / name).read_bytes()).hexdigest() for name in images._FILES]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=idx)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        point_at(closed.getsockname()[1], hashes)
        with pytest.raises(ConnectionError, match="Check the network"):
            datasets.load_mnist()
        point_at(server.server_port, hashes[::-1])
        with pytest.raises(ValueError, match="wrong hash"):
            datasets.load_mnist()
        point_at(server.server_port, hashes)
        assert len(datasets.load_mnist().train[0]) == 11
        server.shutdown()
        point_at(closed.getsockname()[1], hashes)
        assert len(datasets.load_mnist().test[0]) == 2


def track_text(spans, offset=0):
    """Walker w is at (frame, w) during its span."""
    return "".join(
        f"{offset + 10 * frame}\t{walker}.0\t{frame}\t{walker}\n"
        for walker, span in enumerate(spans)
        for frame in span
    )


def test_windows_need_two_complete_walkers_and_neighbours_ignore_the_future(tmp_path):
    (tmp_path / "t.txt").write_text(track_text([range(25), range(21), range(8)]))
    tracks = datasets.read_tracks(tmp_path / "t.txt")
    assert tracks.past[:, 0].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert tracks.future[0, :, 0].tolist() == list(range(8, 20))
    assert tracks.present.sum(1).tolist() == [2, 2, 1, 1]
    assert tracks.neighbours[0, :2, -1].tolist() == [[7, 1], [7, 2]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace("\t", "   ").strip(),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
)
def test_track_files_work_as_people_save_them(save, tmp_path):
    text = track_text([range(22), range(21)])
    (tmp_path / "clean").write_text(text)
    (tmp_path / "saved").write_bytes(save(text).encode())
    torch.testing.assert_close(
        *(datasets.read_tracks(tmp_path / name) for name in ("clean", "saved"))
    )


@pytest.mark.parametrize(
    ("tail", "message"), [("990\t0", "truncated"), ("0 0 5 5", "twice"), ("990 0 nan 1", "finite")]
)
def test_a_damaged_track_file_is_named(tail, message, tmp_path):
    (tmp_path / "t.txt").write_text(track_text([range(20)] * 2) + tail)
    with pytest.raises(ValueError, match=f"t.txt .*{message}"):
        datasets.read_tracks(tmp_path / "t.txt")


def test_the_test_scene_is_left_out_and_no_window_crosses_the_split(tmp_path, monkeypatch):
    for name, (scene, boundary, _, _) in pedestrians._FILES.items():
        monkeypatch.setitem(pedestrians._FILES, name, (scene, boundary, 82, ""))
        (tmp_path / name).write_text(track_text([range(41)] * 2, boundary - 210))
    train, validation, test = datasets.load_eth_ucy("univ", tmp_path)
    assert train.recording.bincount().tolist() == [4, 4, 0, 0, 4, 4, 4, 4]
    assert validation.recording.bincount().tolist() == [2, 2, 0, 0, 2, 2, 2, 2]
    assert test.recording.bincount().tolist() == [0, 0, 44, 44]
    assert train.future[..., 0].max() < validation.past[..., 0].min()
    path = tmp_path / "biwi_eth.txt"
    path.write_text("".join(path.read_text().splitlines(True)[:-1]))
    with pytest.raises(ValueError, match="biwi_eth.txt is truncated"):
        datasets.load_eth_ucy("univ", tmp_path)


def test_tracks_are_not_joined_across_a_gap(tmp_path):
    (tmp_path / "t.txt").write_text(track_text([[*range(10), *range(50, 60)]] * 2))
    with pytest.raises(ValueError, match="no 20 consecutive frames"):
        datasets.read_tracks(tmp_path / "t.txt")
