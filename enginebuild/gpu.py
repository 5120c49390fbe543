"""The GPUs of this machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    uuid: str
    """What CUDA_VISIBLE_DEVICES takes to select this card."""
    name: str
    sm: int
    """The compute capability: 89 for 8.9."""
    cores: int
    memory_gib: int
    driver: str
    cuda: str
    """The newest CUDA version that the driver supports."""

    @property
    def identity(self) -> str:
        """The same for two cards of one model, and for no others."""
        return f"{self.name}, sm{self.sm}, {self.cores} cores, {self.memory_gib} GiB"


def visible() -> list[Gpu]:
    """The GPUs that CUDA would show to a child of this process."""
    return []
