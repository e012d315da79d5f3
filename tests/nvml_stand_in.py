"""Compile a stand-in libnvidia-ml.so.1, for the real pynvml to load, and set what it answers."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

MIB = 2**20
UNKNOWN_BYTES = 2**64 - 1
DRIVER = -1


@functools.cache
def _library(lists):
    compiler = shutil.which("cc")
    if sys.platform != "linux" or not compiler:
        pytest.skip("needs Linux and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library")
        subprocess.run(
            [compiler, "-shared", "-fPIC", f"-DLISTS={lists}", "-o", output, Path(__file__).with_suffix(".c")],
            check=True,
        )
        return output.read_bytes()


class Nvml:
    """Idle cards with made-up readings. The keys are those of nvml_stand_in.c; None takes one away."""

    def __init__(self, folder, cards=1, lists="_v3"):
        folder.mkdir(exist_ok=True)
        (folder / "libnvidia-ml.so.1").write_bytes(_library(lists))
        self._file = folder / "answers"
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(self._file)}
        self._answers = {}
        self.set(DRIVER, init=0, count=cards, driver="590.48.01", cuda=13010)
        for card in range(cards):
            self.set(card, present=1, name="NVIDIA H100", uuid=f"GPU-{card}abc", bus=0x41 + card, minor=card)
            self.set(card, busy=0, milliwatts=70_000, cap_milliwatts=700_000, temperature=40)
            self.set(card, memory=(500 * MIB, 81920 * MIB), compute={}, samples={})

    def set(self, device=0, **answers):
        self._answers.setdefault(device, {}).update(answers)
        lines = [
            f"{owner} {key} {_words(value)}\n"
            for owner, table in self._answers.items()
            for key, value in sorted(table.items())
            if value is not None
        ]
        draft = self._file.with_suffix(".draft")
        draft.write_text("".join(lines))
        draft.replace(self._file)

    def add_slice(self, position, instance, memory, card=0, **answers):
        self.set(card, mig=1, busy=None, samples=None)
        self.set(100 * (card + 1) + position, present=1, instance=instance, memory=memory, **answers)


def _words(value):
    if isinstance(value, dict):
        value = tuple(number for pair in value.items() for number in pair)
    return " ".join(map(str, value)) if isinstance(value, tuple) else value
