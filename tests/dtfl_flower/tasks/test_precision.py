"""PyTorch's precision settings belong to the whole process, so each case gets its own."""

import subprocess
import sys

import pytest
import torch

import dtfl_flower as dtfl

SCRIPT = """
import os, sys, torch
import dtfl_flower as dtfl, dtfl_flower.running.runner
from dtfl_flower.tasks.processors import full_precision

backends = torch.backends
HOLDERS = backends, backends.cudnn, backends.cudnn.conv, backends.mkldnn.matmul

def precisions():
    return [holder.fp32_precision for holder in HOLDERS]

for number, setting in enumerate(sys.argv[2:]):
    if os.fork():
        assert os.wait()[1] == 0, setting
        continue
    exec(setting)
    before = precisions()
    values = {"model": "lenet", "num-clients": 4, "num-server-rounds": 2, "device": "cpu"}
    run = dtfl.run(values, out=f"{sys.argv[1]}/{number}", quiet=True, report=False)
    assert next(run.model(0.5).parameters()).dtype == torch.get_default_dtype()
    with full_precision():
        print(backends.cudnn.conv.fp32_precision, flush=True)
    assert precisions() == before
    os._exit(0)
"""
CONVOLUTIONS_IN_A_RUN = {
    "backends.fp32_precision = 'tf32'": "tf32",
    "backends.fp32_precision = 'ieee'": "ieee",
    "backends.cudnn.conv.fp32_precision = 'ieee'": "ieee",
    "torch.set_float32_matmul_precision('medium')": "ieee",
    "torch.set_default_dtype(torch.float64)": "ieee",
    "torch.set_default_dtype(torch.bfloat16)": "ieee",
}


@pytest.mark.slow
def test_a_run_works_under_each_setting_and_leaves_it_as_it_was(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path, *CONVOLUTIONS_IN_A_RUN]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == list(CONVOLUTIONS_IN_A_RUN.values())


def test_autocast_around_a_run_is_refused(tmp_path):
    with torch.autocast("cpu"), pytest.raises(dtfl.InputError, match="inside its forward"):
        dtfl.run({"num-clients": 2}, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
