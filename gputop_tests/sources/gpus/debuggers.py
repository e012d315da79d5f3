"""The names of a process's running kernels, from its vendor's debugger, which stops the process while it looks."""

from __future__ import annotations

import os
import re

from gputop_tests.model.text import one_line
from gputop_tests.sources.stacks import tools

CUDA_GDB, ROCGDB = "cuda-gdb", "rocgdb"
_MAX_KERNELS = 4
_HOMES = {CUDA_GDB: ("CUDA_HOME", "/usr/local/cuda"), ROCGDB: ("ROCM_PATH", "/opt/rocm")}
_QUESTIONS = {CUDA_GDB: "info cuda kernels", ROCGDB: "info threads"}
_KERNEL = {
    # The name follows the grid's and the block's dimensions. A kernel's arguments are left out.
    CUDA_GDB: re.compile(r"\(\d+,\d+,\d+\) +\(\d+,\d+,\d+\) +(\S.*?)(?:\((?:\w+=|\)|\.\.\.)| *$)", re.M),
    ROCGDB: re.compile(r'AMDGPU Wave \S+ \S+ +(?:"[^"]*" +)?(?:0x[0-9a-f]+ in )?(\S.*?) ?\((?!anonymous)'),
}
_SETTINGS = ("auto-load off", "print frame-arguments none", "width 0")


def find(debugger: str) -> str | None:
    variable, default = _HOMES[debugger]
    return tools.find(debugger) or tools.find(f"{os.environ.get(variable, default)}/bin/{debugger}")


def running_kernels(debugger: str, pid: int, timeout_s: float) -> list[str]:
    # cuda-gdb names kernels without the host libraries' symbols, and then in half the time.
    wanted = (*_SETTINGS, *["auto-solib-add off"] * (debugger == CUDA_GDB))
    settings = [word for setting in wanted for word in ("-iex", f"set {setting}")]
    arguments = ["-nx", "-batch", *settings, "-p", str(pid), "-ex", _QUESTIONS[debugger]]
    return kernels_in(debugger, tools.run(find(debugger) or debugger, arguments, timeout_s))


def kernels_in(debugger: str, output: str) -> list[str]:
    return [one_line(name, 200) for name in dict.fromkeys(_KERNEL[debugger].findall(output))][:_MAX_KERNELS]
