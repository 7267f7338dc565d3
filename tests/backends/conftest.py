import importlib.util

import pytest

from litert_lm.backends.webgpu.adapters import best_adapter
from litert_lm.backends.webgpu.device import Device
from litert_lm.errors import NoAdapterError


@pytest.fixture(scope="session", params=["wgpu", "baseline", "dawn"])
def device(request, gpu_adapter):
    """wgpu's best; the same held to WebGPU's default limits with no optional feature; and Dawn's, where it has one."""
    if request.param != "dawn":
        return Device(*best_adapter("wgpu"), baseline=request.param == "baseline")
    if not importlib.util.find_spec("wgpudawn"):
        pytest.skip("The dawn extra is not installed.")
    try:
        return Device(*best_adapter("dawn"))
    except NoAdapterError:
        pytest.skip("Dawn accepts none of this machine's adapters.")
