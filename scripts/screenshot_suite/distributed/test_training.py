"""The stuck job in the screenshots: one rank fails an assert and moves on, while the others wait for it."""

import time

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def average(tensor):
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


@pytest.mark.parametrize("size", [64, 512, 4096])
def test_average(size):
    time.sleep(3)
    assert average(torch.ones(size)).sum() == size


def test_gradients():
    gradients = torch.ones(8) / (dist.get_rank() - 2)
    print(f"gradient norm {gradients.norm():.3f}")
    if not gradients.isfinite().all():
        pytest.fail("the gradients overflowed")
    assert average(gradients).isfinite().all()


def test_checkpoint():
    dist.barrier()
