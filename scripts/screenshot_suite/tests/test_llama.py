import pytest
from models.device import dispatch

batches = pytest.mark.parametrize("batch", [f"bs{2**power}" for power in range(7)])
dtypes = pytest.mark.parametrize("dtype", ["f16", "f32", "fp8", "i8"])


@batches
@dtypes
def test_prefill(device, dtype, batch):
    assert dispatch(device, f"prefill {dtype} {batch}")


@batches
@dtypes
def test_decode(device, dtype, batch):
    assert dispatch(device, f"decode {dtype} {batch}") > 62
