"""Install the gcloud that the tests drive, from conda-forge, in ferry's cache folder. `make setup` runs this."""

import asyncio

from ferry.backends.cache import cache_folder
from ferry_core import files

VERSION = "588.0.0"
PREFIX = cache_folder("gcloud") / VERSION
READY = PREFIX / "ferry-ready"  # written last, so an interrupted install is made again


async def install():
    import rattler

    files.remove(PREFIX)
    records = await rattler.solve(
        ["conda-forge"], [f"google-cloud-sdk={VERSION}"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, PREFIX, show_progress=False)
    READY.touch()


if __name__ == "__main__":
    if not READY.exists():
        asyncio.run(install())
    print(f"gcloud {VERSION} is in {PREFIX}")
