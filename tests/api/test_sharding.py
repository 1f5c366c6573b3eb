"""Several devices, and several hosts, give what one device gives.

The number of devices is fixed when JAX starts, so the checks run in new processes.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_together(*commands, devices):
    """Run a function of `sharding_checks` in each of several processes, which must succeed."""
    flags = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Compiling takes nearly all the time.
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.api.sharding_checks", *command],
            cwd=Path(__file__).parents[2],
            env=os.environ | flags,
        )
        for command in commands
    ]
    try:
        for process in processes:
            assert process.wait(timeout=300) == 0
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "check", ["numpy_data", "fitting", "jax_data", "every_family", "communication", "users_own"]
)
def test_four_devices(check):
    run_together([check], devices=4)


def test_two_hosts():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run_together(*(["one_of_two_hosts", address, number] for number in "01"), devices=2)
