"""Chooses a driver and an adapter, and keeps the one device on it that a process's engines share."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any

from litert_lm.backends.executor import DeviceInfo
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Dawn, Driver, Wgpu
from litert_lm.errors import DeviceError, InvalidArgumentError, NoAdapterError

DRIVER_VARIABLE = "LITERT_LM_WEBGPU"
_DRIVERS: dict[str, Callable[[], Driver]] = {"wgpu": functools.cache(Wgpu), "dawn": functools.cache(Dawn)}
_ADAPTER_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}

_devices: dict[tuple[str, str], Device] = {}
_opening = threading.Lock()
_opened_by: int | None = None


def open_device(name_substring: str = "") -> Device:
    """The best adapter whose name has this substring. Dawn is used where it is installed and offers more than wgpu."""
    global _opened_by
    choice = os.environ.get(DRIVER_VARIABLE, "").lower()
    if choice and choice not in _DRIVERS:
        raise InvalidArgumentError(f"{DRIVER_VARIABLE} is {choice!r}; it must be 'wgpu' or 'dawn', or be unset.")
    if _opened_by not in (None, os.getpid()):
        raise DeviceError("A GPU cannot be used after a fork. Start workers with multiprocessing's 'spawn' method.")
    _opened_by = os.getpid()
    with _opening:
        key = choice, name_substring.lower()
        if key not in _devices or _devices[key].failed:
            driver, adapter = best_adapter(choice, name_substring)
            shared = (d for d in _devices.values() if d.driver is driver and d.info.name == adapter.info["device"])
            _devices[key] = next((device for device in shared if not device.failed), None) or Device(driver, adapter)
        return _devices[key]


def import_driver() -> None:
    """The part of opening a device that needs the interpreter. The rest can run beside other work."""
    choice = os.environ.get(DRIVER_VARIABLE, "").lower() or ("dawn" if importlib.util.find_spec("wgpudawn") else "wgpu")
    with contextlib.suppress(KeyError, ImportError):  # open_device explains
        _DRIVERS[choice]()


def find_adapter(name_substring: str = "") -> DeviceInfo:
    """Opens the device that an executor would use."""
    return open_device(name_substring).info


def _rank(adapter: Any) -> tuple[int, bool]:
    """Windows lists a GPU under both Vulkan and Direct3D."""
    return _ADAPTER_RANKS.get(adapter.info["adapter_type"], 2), adapter.info["backend_type"] != "Vulkan"


def best_adapter(driver_name: str, name_substring: str = "") -> tuple[Driver, Any]:
    has_dawn = importlib.util.find_spec("wgpudawn") is not None
    if driver_name == "dawn" and not has_dawn:
        raise NoAdapterError(f"{DRIVER_VARIABLE} asks for Dawn. Install the `dawn` extra.")
    if not driver_name and has_dawn:
        with contextlib.suppress(NoAdapterError):
            driver, adapter = best_adapter("dawn", name_substring)
            if adapter.info["adapter_type"] != "CPU" and driver.matrix_shape(adapter):
                return driver, adapter
    driver = _DRIVERS[driver_name or "wgpu"]()
    adapters = sorted(driver.adapters(), key=_rank)
    if not adapters:
        raise NoAdapterError(
            "WebGPU found no adapter. Install your GPU's driver (on Linux, its Vulkan driver, or mesa-vulkan-drivers "
            "for a software one), or use Backend.CPU()."
        )
    for adapter in adapters:
        if name_substring.lower() in f"{adapter.info['vendor']} {adapter.info['device']}".lower():
            return driver, adapter
    names = ", ".join(adapter.info["device"] for adapter in adapters)
    raise NoAdapterError(f"No adapter's name contains {name_substring!r}. This machine has: {names}.")
