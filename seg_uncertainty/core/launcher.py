"""What torchrun tells a process. It can be read without torch."""

import os


def launched() -> tuple[int, int]:
    """The rank and the number of processes that a launcher has set."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
