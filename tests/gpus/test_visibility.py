import pytest

from gputop_tests.sources.gpus.readings import AMD, NVIDIA, Device
from gputop_tests.sources.gpus.visibility import CUDA, HIP, ORDER, ROCR, select


def cards(vendor, names="aaaa"):
    return [
        Device(str(n), name, vendor, ordinal=n, uuids=(f"GPU-ab{n}f", f"MIG-{n}a", f"MIG-{n}b"))
        for n, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("vendor", "variables", "visible", "rejected"),
    [
        (AMD, {}, [0, 1, 2, 3], []),
        (AMD, {ROCR: "2,3", HIP: "1"}, [3], []),
        (AMD, {ROCR: ""}, [], []),
        (AMD, {ROCR: "3, GPU-AB1"}, [3, 1], []),
        (AMD, {ROCR: "0,GPU-ab,1"}, [0], ["GPU-ab"]),
        (AMD, {ROCR: "1,1,2"}, [1], ["1"]),
        (AMD, {ROCR: "2,3", HIP: "2"}, [], ["2"]),
        (AMD, {HIP: "1", CUDA: "2"}, [1], []),
        (AMD, {HIP: "", CUDA: "2"}, [2], []),
        (NVIDIA, {ROCR: "1", HIP: "1"}, [0, 1, 2, 3], []),
        (NVIDIA, {CUDA: "2,-1,0"}, [2], ["-1"]),
        (NVIDIA, {CUDA: "MIG-2a,MIG-2b,MIG-GPU-ab3f/1/0"}, [2, 3], []),
    ],
)
def test_selection(vendor, variables, visible, rejected):
    selection = select(cards(vendor), vendor, variables)
    assert [device.ordinal for device in selection.devices] == visible
    assert [entry for _, entry in selection.rejected] == rejected


def test_cuda_numbers_unlike_cards_in_an_order_that_we_cannot_see():
    unlike = cards(NVIDIA, "ab")
    assert not select(unlike, NVIDIA, {CUDA: "0"}).exact
    assert select(unlike, NVIDIA, {CUDA: "0", ORDER: "PCI_BUS_ID"}).exact
    assert select(unlike, NVIDIA, {CUDA: "GPU-ab1f"}).exact
