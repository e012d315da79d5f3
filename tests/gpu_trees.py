"""Stand-in AMD sysfs trees, laid out as amdgpu and KFD do. Every reading in them is made up.

    tree = AmdTree.build("sysfs", cards=2)      # before the monitor starts
    tree = AmdTree("sysfs")                     # in any other process, such as a watched test
    tree.use(gpu=1, held=2 * GIB)               # this process, or pid=...
    tree.set_load(100, watts=250, gpu=1)

It needs only the standard library of Python 3.8; ``AmdTree.install(folder)`` copies it beside a watched test.
"""

import json
import os
import shutil
import threading
from pathlib import Path

GIB = 2**30
W7900 = {"device": 0x7448, "target": 110000, "simds": 192, "per_cu": 2, "vram": 45 * GIB, "cap": 295, "idle": 18}
MI300X = {"device": 0x74A1, "target": 90402, "simds": 1216, "per_cu": 4, "vram": 192 * GIB, "cap": 750, "idle": 140}
_KFD = "class/kfd/kfd"


class AmdTree:
    """GPUs are numbered as ROCm numbers them: card by card, each card's partitions in turn."""

    def __init__(self, root):
        self.root = Path(root).absolute()
        layout = json.loads((self.root / "layout.json").read_text())
        self.cards, self.partitions, self.model = layout["cards"], layout["partitions"], layout["model"]

    @classmethod
    def build(cls, root, cards=1, partitions=1, model=None):
        """Idle W7900s, or MI300Xs when they are partitioned."""
        Path(root).mkdir(parents=True, exist_ok=True)
        layout = {"cards": cards, "partitions": partitions, "model": model or (MI300X if partitions > 1 else W7900)}
        (Path(root) / "layout.json").write_text(json.dumps(layout))
        tree = cls(root)
        # sysfs's links form loops. pytest would follow them for ever, but stays out of what looks like a venv.
        tree.write("pyvenv.cfg", "")
        for folder in (f"{_KFD}/proc", "class/drm"):
            (tree.root / folder).mkdir(parents=True)
        tree.write(f"{_KFD}/topology/nodes/0/gpu_id", 0)
        tree.write(f"{_KFD}/topology/nodes/0/properties", "cpu_cores_count 2\nsimd_count 0")
        for gpu in range(cards * partitions):
            if gpu % partitions == 0:
                tree._add_card(gpu)
            tree._add_node(gpu)
        return tree

    @staticmethod
    def install(folder):
        shutil.copy(__file__, folder)

    def set_load(self, busy_pct, watts=None, gpu=0):
        """For the GPU's whole card. Without ``watts``, the power is that of real work at this load."""
        if watts is None:
            watts = self.model["idle"] + (0.9 * self.model["cap"] - self.model["idle"]) * busy_pct / 100
        # In this order, no reader sees a high load at the old, idle power.
        self.write(self.card(gpu) / "hwmon/hwmon0/power1_average", int(watts * 1_000_000))
        self.write(self.card(gpu) / "gpu_busy_percent", busy_pct)

    def set_vram(self, used, gpu=0):
        self.write(self.card(gpu) / "mem_info_vram_used", used)

    def use(self, pid=None, gpu=0, held=2 * GIB, occupancy=None):
        """List a process as a user of the GPU. Call it again to change what it holds."""
        folder, gpu_id = self.process(pid), self.gpu_id(gpu)
        self.write(folder / f"vram_{gpu_id}", held)
        if occupancy is not None:
            self.write(folder / f"stats_{gpu_id}/cu_occupancy", occupancy)
        self.write(folder / f"queues/{gpu}/gpuid", gpu_id)
        for other in map(self.gpu_id, range(self.cards * self.partitions)):
            if not (folder / f"vram_{other}").exists():
                (folder / f"vram_{other}").write_text("0\n")

    def release(self, pid=None):
        shutil.rmtree(self.process(pid))

    def block(self, gpu=0):
        """Make reads of the card's load block, as on a wedged GPU."""
        draft = self.root / f"pipe-{os.getpid()}"
        os.mkfifo(draft)
        draft.replace(self.card(gpu) / "gpu_busy_percent")

    def card(self, gpu=0):
        return self.root / "devices/pci0000:00" / self.address(gpu)

    def address(self, gpu=0):
        return f"0000:{self._bus(gpu):02x}:00.0"

    def node(self, gpu=0):
        return self.root / f"{_KFD}/topology/nodes/{gpu + 1}"

    def process(self, pid=None):
        return self.root / f"{_KFD}/proc/{pid or os.getpid()}"

    @staticmethod
    def gpu_id(gpu):
        return 40000 + gpu

    def write(self, name, value):
        """In one step, so that a reader never sees half of it."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.root / f"draft-{os.getpid()}-{threading.get_ident()}"
        draft.write_text(f"{value}\n")
        draft.replace(path)

    def _bus(self, gpu):
        return 0x21 + gpu // self.partitions

    def _add_card(self, gpu):
        files = {
            "vendor": "0x1002",
            "device": hex(self.model["device"]),
            "uevent": f"DRIVER=amdgpu\nPCI_ID=1002:{self.model['device']:04X}\nPCI_SLOT_NAME={self.address(gpu)}",
            "mem_info_vram_total": self.model["vram"],
            "mem_info_vram_used": 2 * GIB,
            "hwmon/hwmon0/name": "amdgpu",
            "hwmon/hwmon0/power1_cap": self.model["cap"] * 1_000_000,
            "hwmon/hwmon0/temp1_input": 41000,
        }
        for name, value in files.items():
            self.write(self.card(gpu) / name, value)
        self.set_load(0, gpu=gpu)

    def _add_node(self, gpu):
        partition = gpu % self.partitions
        properties = {
            "cpu_cores_count": 0,
            "simd_count": self.model["simds"] // self.partitions,
            "simd_per_cu": self.model["per_cu"],
            "gfx_target_version": self.model["target"],
            "vendor_id": 0x1002,
            "device_id": self.model["device"],
            "location_id": self._bus(gpu) << 8 | partition,
            "domain": 0,
            "drm_render_minor": 128 + gpu,
            "unique_id": 0xA0B0C0D0E0F00000 + self._bus(gpu),
        }
        self.write(self.node(gpu) / "gpu_id", self.gpu_id(gpu))
        self.write(self.node(gpu) / "properties", "\n".join(f"{name} {value}" for name, value in properties.items()))
        self.write(self.node(gpu) / "mem_banks/0/properties", f"size_in_bytes {self.model['vram'] // self.partitions}")
        device = self.root / f"devices/platform/amdgpu_xcp_{gpu}" if partition else self.card(gpu)
        for name in (f"card{gpu}", f"renderD{128 + gpu}"):
            (device / "drm" / name).mkdir(parents=True)
            (device / "drm" / name / "device").symlink_to("../..")
            (self.root / "class/drm" / name).symlink_to(Path("../..") / device.relative_to(self.root) / "drm" / name)
