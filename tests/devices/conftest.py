import types

import pytest

from tests.devices.pretend import PretendDevice


@pytest.fixture(params=["cuda", "mps"])
def pretend(request, monkeypatch):
    """A pretend device, which exists only inside `with pretend:`."""
    properties = types.SimpleNamespace(total_memory=2**34)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: properties)
    return PretendDevice(request.param)
