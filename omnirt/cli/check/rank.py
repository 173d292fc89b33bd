"""`python -m omnirt.cli.check.rank PLATFORM FOLDER SIZE RANK`: one side of the check of collectives."""

import sys

import torch
import torch.distributed

from omnirt.platforms.discovery import load_platform


def main(name: str, folder: str, size: int, rank: int) -> None:
    platform = load_platform(name)
    if platform.device_count() != 1:
        sys.exit(f"a process that was given one device sees {platform.device_count()}")
    total = platform.upload(torch.full([8], rank + 1.0))
    store = f"file://{folder}/store"
    torch.distributed.init_process_group(platform.collective_backend, store, world_size=size, rank=rank)
    torch.distributed.all_reduce(total)
    found = total.tolist()
    torch.distributed.destroy_process_group()
    if found != [size * (size + 1) / 2] * 8:
        sys.exit(f"{platform.collective_backend} summed the numbers 1 to {size} to {found}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
