import subprocess

import pytest

import run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(run, "PYTHON", tmp_path / ".venv" / "python")

    def install(version, platform, processor):
        with monkeypatch.context() as patch:
            patch.setattr("sys.version_info", (*version, 0))
            patch.setattr("sys.platform", platform)
            patch.setattr("platform.machine", lambda: processor)
            patch.setattr("platform.mac_ver", lambda: ("",))
            run.install("dev")

    return install


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (((3, 15), "linux", "x86_64"), "Python 3.15.* 3.11 to 3.14"),
        (((3, 12), "darwin", "x86_64"), "Intel Macs"),
        (((3, 12), "linux", "armv7l"), "no wheels for .*armv7l"),
    ],
)
def test_a_system_with_no_wheels_is_named_before_any_work(system, message, machine, monkeypatch):
    monkeypatch.setattr("venv.create", lambda *_, **__: pytest.fail("began to install"))
    with pytest.raises(SystemExit, match=message):
        machine(*system)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (
            "ERROR: No matching distribution found for numba>=0.61",
            "no wheel of numba>=0.61 for Python 3.14",
        ),
        ("broken by 'NewConnectionError(...)'\nNo matching distribution found for x", "network"),
        ("OSError: [Errno 28] No space left on device", "disk is full"),
        ("ERROR: ResolutionImpossible: for help visit", "constraints.txt"),
        ("error: subprocess-exited-with-error", "pip's own message"),
    ],
)
def test_a_failed_install_names_its_cause(output, message, machine, monkeypatch, capsys):
    monkeypatch.setattr("venv.create", lambda *_, **__: None)
    monkeypatch.setattr(run, "system", lambda: "Python 3.14")
    monkeypatch.setattr(
        "subprocess.run", lambda c, **_: subprocess.CompletedProcess(c, 1, "", output)
    )
    with pytest.raises(SystemExit, match=message) as error:
        machine((3, 14), "darwin", "arm64")
    assert ("network" in str(error.value)) == (message == "network")
    assert output in capsys.readouterr().err
