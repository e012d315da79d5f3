import os

import pytest
from models.device import dispatch

_MANY_WORKERS = os.environ.get("PYTEST_XDIST_WORKER_COUNT") != "4"
sizes = pytest.mark.parametrize("size", range(128, 4096 * (5 if _MANY_WORKERS else 1), 256))


@sizes
def test_matmul(device, size):
    assert dispatch(device, f"matmul {size}")


@sizes
def test_attention(device, size):
    assert dispatch(device, f"attention {size}")


@sizes
def test_conv(device, size):
    if size % 5 == 0:
        pytest.skip("not a supported shape")
    assert dispatch(device, f"conv {size}")
