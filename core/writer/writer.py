"""Runs a step's work, with each device's kernels."""

from collections.abc import Sequence

import torch

from kvfill.core.writer import bus
from kvfill.core.writer.moves import Moves, TokenLayout
from kvfill.core.writer.staging import SLOT_BYTES, Located, Stager, by_reach, staged_row_bytes
from kvfill.core.writer.table import Copy
from kvfill.core.writer.transfer import BankTransfer, Targets
from kvfill.core.writer.trials import Mover, proven_gather, proven_kernel, proven_mover

Work = Copy | Moves


class Writer:
    """Is told its targets and layouts up front, so that nothing is compiled inside a step."""

    def __init__(self, targets: Sequence[Targets], from_host: bool, threads: int = 1) -> None:
        """For a GPU, `threads` gather the pages that lie in pageable memory."""
        devices = {each.device for each in targets}
        self._kernels = {device: proven_kernel(device) for device in devices}
        self._movers: dict[tuple[torch.device, TokenLayout], Mover] = {}
        slot_bytes = max([SLOT_BYTES, *map(staged_row_bytes, targets)])
        self._stagers = {
            device: Stager(device, proven_gather(threads), slot_bytes)
            for device in devices
            if from_host and bus.reaches(device)
        }
        self.launches = 0

    def prepare_moves(self, targets: Targets, layout: TokenLayout) -> bool:
        """Whether the targets' device has a kernel for `Moves` of this layout."""
        if not (layout.suits(targets) and (mover := proven_mover(targets.device, layout))):
            return False
        self._movers[targets.device, layout] = mover
        return True

    def write(self, work: Sequence[Work]) -> None:
        """Write in place. Nothing is written unless all of it is within bounds."""
        copies: dict[torch.device, list[Copy]] = {}
        moves: list[Moves] = []
        to_stage: list[Located] = []
        for each in work:
            each.check_bounds()
            in_place: Work | None = each
            if bus.reaches(each.targets.device) and not isinstance(each, BankTransfer):
                in_place, staged = by_reach(each)
                to_stage += [staged] if staged else []
            if isinstance(in_place, Moves):
                moves.append(in_place)
            elif in_place:
                copies.setdefault(each.targets.device, []).append(in_place)
        # First what is ready, so that the device is busy while the host gathers.
        for of_device in copies.values():
            self._launch(of_device)
        for ready in moves:
            self._launch(ready)
        for rest in to_stage:
            for piece in self._stagers[rest.targets.device].stage(rest):
                self._launch(piece if isinstance(piece, Moves) else [piece])

    def _launch(self, work: Moves | Sequence[Copy]) -> None:
        if isinstance(work, Moves):
            self._movers[work.targets.device, work.layout](work)
        else:
            self._kernels[work[0].targets.device](work)
        self.launches += 1
