"""The local command that leads to a shell on the far side."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from gputop_tests.model.errors import UserError
from gputop_tests.model.text import one_line

# A terminal would echo and alter what is sent, and the forwardings of the user's config may be in use already.
_SSH_OPTIONS = ("-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes")


@dataclass(frozen=True)
class Route:
    label: str
    prefix: tuple[str, ...]
    is_ssh: bool = False

    @classmethod
    def ssh(cls, host: str, config: Path | None) -> Route:
        # An old ssh puts the name into a ProxyCommand's shell line as it is.
        if not re.fullmatch(r"[\w\[][\w.@:%+=/\[\]-]*", host):
            raise UserError(
                f"--ssh: '{one_line(host, 80)}' is not a host. Give a name from your SSH config, [USER@]HOST or "
                "ssh://[USER@]HOST:PORT. Other options of ssh go in a file named by --ssh-config."
            )
        if config and not os.access(config, os.R_OK):
            raise UserError(f"--ssh-config: cannot read {config}.")
        return cls(host, ("ssh", *(("-F", str(config)) if config else ()), *_SSH_OPTIONS, "--", host), is_ssh=True)

    @classmethod
    def through(cls, prefix: str) -> Route:
        try:
            words = shlex.split(prefix)
        except ValueError as error:
            raise UserError(f"--exec cannot be split into words: {str(error).lower()}.") from None
        if not words or not words[0]:
            raise UserError("--exec names no command. Give one such as 'docker exec -i NAME'.")
        return cls(one_line(prefix.strip(), 200), (os.path.expanduser(words[0]), *words[1:]))

    def command(self, may_prompt: bool) -> list[str]:
        """Return the command that starts a shell on the far side.

        Only the bare word ``sh`` follows the prefix, so it means the same whether or not a login shell reads it on the
        way.
        """
        batch = ["-o", "BatchMode=yes"] if self.is_ssh and not may_prompt else []
        return [self.prefix[0], *batch, *self.prefix[1:], "sh"]
