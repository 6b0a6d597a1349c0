from dataclasses import replace

import pytest
import torch

from blockq_kernels.ops import add_norm, embedding, launch, linear, moe, persistent
from blockq_kernels.runtime import device, jit
from emulator import emulated, needs_compiler
from support.matrices import CARDS


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=needs_compiler),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def hopper(request):
    """The device for a test of kernels that only SM90 runs."""
    if request.param == "emulated":
        with emulated(CARDS["sm_90a"]):
            yield "cpu"
    elif torch.cuda.get_device_capability(0) == (9, 0):
        yield "cuda"
    else:
        pytest.skip("needs an SM90 GPU")


@pytest.fixture
def as_small_sm80(monkeypatch):
    """This card runs SM80 code, from PTX, within the least shared memory that we support."""
    yield from described_as(monkeypatch, capability=(8, 0), shared_bytes=99 << 10)


@pytest.fixture
def as_unknown_card(monkeypatch):
    """This card is one that NVRTC does not know, so it runs SM90's PTX, without `wgmma`."""
    if torch.cuda.get_device_capability(0) != (9, 0):
        pytest.skip("needs an SM90 GPU")
    yield from described_as(monkeypatch, capability=(9, 5))


def described_as(monkeypatch, **changes):
    def forget_plans():
        linear.plan_for.cache_clear()
        embedding.embedding_kernel.cache_clear()
        add_norm.add_norm_kernel.cache_clear()
        moe.plan_for.cache_clear()

    card = replace(device.describe(0), **changes)
    for module in (jit, launch, linear, moe, persistent):
        monkeypatch.setattr(module, "describe", lambda index: card)
    monkeypatch.setattr(jit, "_loaded", {})
    forget_plans()
    yield
    forget_plans()
