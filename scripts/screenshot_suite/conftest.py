"""The suite in the screenshots. Its tests only pass the time, and write a load into their stand-in GPU's files."""

import os

import pytest
from gpu_trees import AmdTree
from models.device import Device


@pytest.fixture(scope="session")
def device():
    tree, worker = AmdTree("sysfs"), int(os.environ["PYTEST_XDIST_WORKER"][2:])
    # The first worker, which gets the test that hangs, has a card to itself.
    card, turn = (1 + (worker - 1) % (tree.cards - 1), (worker - 1) // (tree.cards - 1)) if worker else (0, 0)
    return Device(tree, card * tree.partitions + turn * 3 % tree.partitions)


def pytest_collection_modifyitems(items):
    """xdist gives the first worker the first tests; put the hang some way into them."""
    [hang] = [item for item in items if item.name == "test_export[bf16]"]
    items.remove(hang)
    items.sort(key=lambda item: sum(item.nodeid.encode()) * 7919 % 101)
    items.insert(5 if os.environ.get("PYTEST_XDIST_WORKER_COUNT") == "4" else 2, hang)
