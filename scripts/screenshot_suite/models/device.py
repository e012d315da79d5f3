import math
import random
import time

from gpu_trees import GIB


class Device:
    def __init__(self, tree, index):
        self.tree, self.index = tree, index

    def hold(self, gib):
        self.tree.use(gpu=self.index, held=int(gib * GIB))
        self.tree.set_vram(int(gib * GIB) * self.tree.partitions, gpu=self.index)

    def load(self, busy_pct):
        self.tree.set_load(int(busy_pct), gpu=self.index)
        self.tree.write(self.tree.card(self.index) / "hwmon/hwmon0/temp1_input", int(41000 + 330 * busy_pct))


def compile_module(device, dice):
    device.load(dice.uniform(4, 14))
    synchronize(dice.uniform(0.5, 1.5), duty=0.4 / device.tree.partitions)


def dispatch(device, name):
    dice = random.Random(name)
    compile_module(device, dice)
    device.hold(8 + device.index * 5 % 14)
    level = dice.uniform(55, 92)
    for step in range(dice.randint(4, 18)):
        device.load(min(level + 12 * math.sin(step / 2) + dice.uniform(-6, 6), 100))
        synchronize(0.5, duty=dice.uniform(0.05, 0.35) / device.tree.partitions)
    return level


def synchronize(seconds, duty):
    busy_until = time.monotonic() + seconds * duty
    while time.monotonic() < busy_until:
        pass
    time.sleep(seconds * (1 - duty))
