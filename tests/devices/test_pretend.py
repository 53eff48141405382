"""The pretend device refuses what the real one would, and nothing else."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices.pretend import DeviceError

# Each takes a tensor (3,) on the device.
FAULTS = {
    "arithmetic": lambda x: x + torch.ones(3),
    "a view": lambda x: x[1:].detach() * torch.ones(2),
    "a list": lambda x: torch.cat([x, torch.ones(3)]),
    "a keyword": lambda x: torch.add(x, x, out=torch.empty(3)),
    "a module left behind": lambda x: nn.Linear(3, 1)(x),
    "an input left behind": lambda x: nn.Linear(3, 1).to(x.device)(torch.ones(3)),
    "a copy on the host": lambda x: x.cpu() + x,
    "a CPU scalar written to": lambda x: torch.tensor(0.0).add_(x.sum()),
    "a device scalar": lambda x: x.sum() * torch.ones(3),
    "device indices": lambda x: torch.ones(3)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.arange(2)),
    "indexed assignment": lambda x: x.__setitem__(torch.arange(2), torch.ones(2)),
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0] + torch.ones(3),
    "a transform": lambda x: torch.func.grad(lambda y: y @ torch.ones(3))(x),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "a CPU generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a CPU generator in place": lambda x: x.normal_(generator=torch.Generator()),
}
MPS_FAULTS = {
    "a cast": lambda x: x.double(),
    "a move": lambda x: torch.ones(3, dtype=torch.float64).to(x.device),
    "a factory": lambda x: x.new_zeros(3, dtype=torch.float64),
    "an array": lambda x: torch.as_tensor(np.ones(3), device=x.device),
    "a module": lambda x: nn.BatchNorm1d(3).double().to(x.device),
    "a temporary": lambda x: torch.ones(3).to(x.device, non_blocking=True) + x,
    "a temporary copied in": lambda x: x.copy_(torch.ones(3), non_blocking=True) + x,
}
ALLOWED = {
    "a CPU scalar": lambda x: x * torch.tensor(2.0, dtype=torch.float64),
    "CPU indices": lambda x: x[torch.arange(2)],
    "a copy": lambda x: x.copy_(torch.ones(3)),
    "a round trip": lambda x: torch.from_numpy(x.cpu().double().numpy()).to(x),
    "a module": lambda x: copy.deepcopy(nn.Linear(3, 1).to(x.device))(x),
    "a transform": lambda x: torch.func.vmap(torch.func.grad(torch.sin))(x),
    "a kept source": lambda x: ((kept := torch.ones(3)).to(x, non_blocking=True).cpu() + kept).to(
        x
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught(fault, pretend):
    with pretend, pytest.raises(DeviceError):
        FAULTS[fault](torch.ones(3, device=pretend.device))


@pytest.mark.parametrize("fault", MPS_FAULTS)
def test_some_faults_are_only_mpss(fault, pretend):
    with pretend:
        x = torch.ones(3, device=pretend.device)
        if pretend.mps:
            with pytest.raises(DeviceError, match="float64|temporary"):
                MPS_FAULTS[fault](x)
        else:
            MPS_FAULTS[fault](x)


@pytest.mark.parametrize("call", ALLOWED)
def test_what_a_device_allows_stays_on_it(call, pretend):
    with pretend:
        source = torch.ones(3)
        assert ALLOWED[call](source.to(pretend.device)).device == pretend.device
        assert source.is_cpu


def test_a_devices_generator_draws_only_there(pretend):
    with pretend:
        torch.rand(3, device=pretend.device, generator=pretend.generator(0))
        with pytest.raises(DeviceError, match="generator"):
            torch.randperm(3, generator=pretend.generator(0))
