"""The guests that all tests share. Each boots when it is first used."""

import pytest

from offpath.targets import Place
from offpath.targets.vm import Vm
from offpath.targets.vm.image import SETUP, Image


@pytest.fixture(scope="session")
def rdma_guests(tmp_path_factory):
    """A `Vm` whose `Place(0)` has the newest kernel and `Place(1)` the oldest."""
    kernels = Image.kernels()
    assert len(kernels) > 1, f"the guests have only Linux {kernels}; on Debian 12, {SETUP}"
    with Vm(tmp_path_factory.mktemp("rdma-guests")) as vm:
        vm.refit(Place(0), kernels[0])
        vm.refit(Place(1), kernels[-1])
        yield vm
