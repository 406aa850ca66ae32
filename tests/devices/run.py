"""Makes every call on each simulated layout, and prints what fails or differs from the CPU.

python -m tests.devices.run SCRATCH_FOLDER [CALL ...]
"""

import dataclasses
import json
import os
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import geomhooks
from geomhooks.models import validation
from tests.devices.calls import CALLS, COMMANDS, Scene
from tests.devices.simulator import CPU, FIRST, LIKE_MPS, SECOND, Devices, OnDevice

# name: (the device of the trunk, that of the head)
LAYOUTS = {
    "one GPU": (FIRST, FIRST),
    "the head on a second GPU": (FIRST, SECOND),
    "MPS": (LIKE_MPS, LIKE_MPS),
}


def numbers(result):
    """All the numbers in a result, as one list."""
    if isinstance(result, torch.Tensor):
        return result.detach().cpu().double().flatten().tolist()
    if isinstance(result, pd.DataFrame):
        return result.select_dtypes("number").astype(float).to_numpy().flatten().tolist()
    if isinstance(result, geomhooks.Results):
        return numbers([result.summary, result.matched, result.text_summary])
    if isinstance(result, torch.nn.Module):
        return numbers(list(result.buffers()))
    if dataclasses.is_dataclass(result):
        return numbers(vars(result))
    if isinstance(result, Mapping):
        return numbers(list(result.values()))
    if isinstance(result, list | tuple):
        return [number for part in result for number in numbers(part)]
    return [float(result)] if isinstance(result, int | float) else []


def faults(folder, names):
    on_cpu = Scene(folder / "cpu", CPU, CPU)
    # Several names can share a call.
    chosen = {call: name for name, call in (CALLS | COMMANDS).items() if name in names or not names}
    expected = {call: numbers(call(on_cpu)) for call in chosen}
    found = {}
    for layout, (device, head_device) in LAYOUTS.items():
        scene = Scene(folder / layout, device, head_device)
        for call, name in chosen.items():
            try:
                with Devices():
                    assert scene.model.lm_head.weight.device == head_device
                    result = numbers(call(scene))
                tolerances = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True}
                torch.testing.assert_close(
                    *map(torch.tensor, (result, expected[call])), **tolerances
                )
            except Exception:
                found[f"{name} with {layout}"] = traceback.format_exc()
    return found


if __name__ == "__main__":
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The devices exist in this thread only.
    # The contract refuses a weight of any subclass as quantized, and the simulator's are of one.
    validation.type = lambda x: torch.nn.Parameter if isinstance(x, OnDevice) else type(x)
    warnings.simplefilter("ignore")
    folder, *names = sys.argv[1:]
    # The CPU would otherwise use another attention kernel, which rounds differently.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        print(json.dumps(faults(Path(folder), names)))
