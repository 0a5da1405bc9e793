"""This process's place in a pod. Outside one, it is the first and only host."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferry_core import checkpoints, files
from ferry_core.errors import JobFailed, UserError
from ferry_core.hardware import Placement


@dataclass(frozen=True)
class Host:
    number: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """The first host alone locks the run folder, and writes what is not a checkpoint."""
        return self.number == 0

    def gather(self, value: int) -> list[int]:
        """Each host's 32-bit `value`. Every host must ask."""
        if self.count == 1:
            return [value]
        from ferry_jax import pod

        return pod.gather(value)

    def first_hosts(self, value: int) -> int:
        return self.gather(value)[0]

    def voting(self, placement: Placement, max_cores: int | None) -> Callable[..., Sequence[bool]]:
        """Whether each flag is set on any host. All get the answer at the same call, and none waits for it."""
        if self.count == 1:
            return lambda *flags: flags
        from ferry_jax import devices, layout, pod

        return pod.Vote(layout.Layout(devices.choose(max_cores, placement.platform)))

    def rows_for_all_devices(self, platform: str | None) -> int:
        """The smallest batch. Every device of a pod must take part, and a lone host may leave some idle."""
        if self.count == 1:
            return 1
        from ferry_jax import devices

        return len(devices.choose(None, platform))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Every host finishes the block before any goes on, and if one fails in it, all do."""
        try:
            yield
        except (UserError, JobFailed):
            self.gather(True)
            raise
        failed = self.gather(False)
        if any(failed):
            raise JobFailed(f"host {failed.index(1)} has failed, and its log says why")

    def check_shared(self, folder: Path) -> None:
        """Each host writes its part of every checkpoint, so all must see one folder, or fill one bucket."""
        if self.count == 1 or checkpoints.is_private(folder):
            return
        marker = folder / f".host-{self.first_hosts(secrets.randbelow(2**31))}"
        if self.is_first:
            files.write_text(marker, "")
        self.gather(0)
        seen = self.gather(marker.exists())
        if self.is_first:
            marker.unlink()
        if not all(seen):
            hint = "keep a pod's run in a gs:// bucket or on a shared file system"
            raise UserError(
                f"host {seen.index(0)} does not see the first host's copy of this folder", folder, hint=hint
            )


def join(backend: str, placement: Placement, max_cores: int | None) -> Host:
    """Join the pod that the flags or the environment name. This must come before any other use of JAX."""
    if backend != "jax":
        return Host()
    from ferry_jax import pod

    return Host(*pod.join(placement, max_cores))
