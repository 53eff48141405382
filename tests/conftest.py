import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def _gpus():
    """CUDA or MPS, if there is one, and the last card too if there are several."""
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is None:
        return []
    last = torch.accelerator.device_count() - 1
    names = [kind.type, *([f"{kind.type}:{last}"] if last else [])]
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@pytest.fixture(params=["cpu", *_gpus()])
def device(request):
    return request.param


@pytest.fixture(params=_gpus())
def gpu(request):
    return request.param


@pytest.fixture
def g():
    return torch.Generator().manual_seed(0)


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float64], ids=str)
def dtype(request):
    return request.param
