"""The programs that start a job's ranks, and the variables by which each rank knows itself."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_PROGRAMS = ("torchrun", "torch.distributed.", "mpirun", "mpiexec", "orterun", "prterun", "hydra_pmi_proxy", "srun")
# The rank, the job's size, and what names the job. Innermost launcher first: srun often starts a torchrun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)


class Membership(NamedTuple):
    job: str
    rank: int
    size: int


def membership(environment: Mapping[str, str]) -> Membership | None:
    """Read this process's job and rank from its variables. Returns None outside a job, and in a job of one rank."""
    for names in _VARIABLES:
        rank, size, *job = (environment.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and all(job):
            return Membership(":".join(job), int(rank), int(size)) if int(size) > 1 else None
    return None


def is_launcher(command: Sequence[str]) -> bool:
    """Whether the command is a launcher of ranks. Its name may follow an interpreter, or ``python -m``."""
    words = [os.path.basename(word) for word in command if not word.startswith("-")][:2]
    is_interpreter = bool(words) and words[0].lower().startswith(("python", "sh", "bash"))
    return any(word.startswith(_PROGRAMS) for word in words[: 1 + is_interpreter])
