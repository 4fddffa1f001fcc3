"""One rising count of frames, from a camera's ids that wrap and restart."""

from collections import Counter

_LAST_16_BIT_ID = 0xFFFF
_LONGEST_GAP = 10_000
"""An id that fell has wrapped if no more frames than this lie between; else it has restarted."""


class FrameCount:
    """Every number up to the last one given out belongs to a frame that was delivered or lost."""

    def __init__(self) -> None:
        self.lost: Counter[str] = Counter()
        self.total = 0
        self._last_id: int | None = None
        self._explained = 0

    def lose(self, cause: str, frames: int = 1) -> None:
        """Count frames whose ids will be absent."""
        if frames > 0:
            self.lost[cause] += frames
            self.total += frames
            self._explained += frames

    def restart(self) -> None:
        """The stream starts again, and cameras differ in whether their ids do."""
        self._last_id = None

    def deliver(self, camera_id: int | None) -> int:
        """The number of a good frame."""
        if camera_id is not None and self._last_id is not None:
            self.lose("missing", _between(self._last_id, camera_id) - self._explained)
        self._last_id, self._explained = camera_id, 0
        self.total += 1
        return self.total - 1


def _between(last: int, new: int) -> int:
    if new >= last:  # Equal in producers that don't count.
        return max(new - last - 1, 0)
    for top in (_LAST_16_BIT_ID, 0xFFFFFFFF):
        gap = top - last + max(new - 1, 0)  # GigE Vision skips 0.
        if last <= top and gap <= _LONGEST_GAP:
            return gap
    return 1  # Unknown, but the frames on either side mustn't pass for neighbours.
