import pytest
from models.pipeline import export


@pytest.mark.parametrize("dtype", ["bf16"])
def test_export(device, dtype):
    module = export(device, "flux", dtype)
    assert module == "flux"
