"""The region guard. Traffic between regions is billed by the byte, and training moves a great many."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ferry_core.errors import UserError
from ferry_launch.cloud import names
from ferry_launch.cloud.interface import CloudError
from ferry_launch.cloud.site import Site, region_of

# Rough dollars per GiB. Google's price depends on the pair of regions; these only give the scale.
SAME_CONTINENT, OTHER_CONTINENT, INTERNET = 0.02, 0.08, 0.12
WEIGHTS_GIB = 124_439_808 * 4 / 2**30  # the smallest GPT-2, in float32
_CONTINENTS = {"us": "northamerica", "nam": "northamerica", "eu": "europe", "eur": "europe"}


def price(here: str, there: str | None) -> float:
    """Dollars per GiB between a region and another location. None is outside Google Cloud."""
    if there is None:
        return INTERNET
    first, second = (re.split(r"[-\d]", location)[0] for location in (here, there))
    same = _CONTINENTS.get(first, first) == _CONTINENTS.get(second, second)
    return SAME_CONTINENT if same else OTHER_CONTINENT


def check_command(site: Site, words: Sequence[str], allowed: bool) -> None:
    """Check every bucket that a command line mentions."""
    mentioned = [found for word in words for found in re.findall(r"gs://[a-z0-9][-_.a-z0-9]+[a-z0-9]", word)]
    for bucket in dict.fromkeys(map(names.bucket, mentioned)):
        try:
            location = site.cloud.bucket_location(bucket)
        except CloudError as error:  # one may read the objects of a public bucket, but not its location
            site.warn(f"cannot tell whether gs://{bucket} is in {site.region}: {error}")
            continue
        if location is not None:
            check_bucket(site, bucket, location, allowed)
        elif not site.dry_run:
            raise UserError(f"there is no bucket gs://{bucket}", hint="see `ferry tpu bucket create --help`")


def check_bucket(site: Site, bucket: str, location: str, allowed: bool) -> None:
    if location != site.region:
        rate, checkpoint = price(site.region, location), 3 * WEIGHTS_GIB  # with Adam's two moments
        problem = (
            f"gs://{bucket} is in {location} and the TPUs are in {site.region}. Traffic between them costs "
            f"about ${rate:.2f} a GiB: ${rate * checkpoint * 96:,.0f} a day for a checkpoint of the smallest "
            f"GPT-2 every 15 minutes, and ${rate * 100:,.0f} each time a worker reads 100 GiB of data"
        )
        _object(site, problem, f"use a bucket in {site.region}", allowed)


def check_coordinator(site: Site, address: str, members: int, allowed: bool) -> None:
    """Check this machine, known by the `address` at which the swarm's members will reach it."""
    if any(worker.internal_ip == address for tpu in site.tpus.get() for worker in tpu.workers):
        return
    found = [region_of(zone) for zone in site.cloud.zones_of_machine(address)]
    if site.region in found:
        return
    rate = price(site.region, found[0] if found else None)
    daily_gib = WEIGHTS_GIB * members * 24 * 60 * (2 if found else 1)  # what enters Google Cloud is free
    where = f"is in {found[0]}" if found else f"is no VM of project {site.cloud.project}"
    problem = (
        f"this machine ({address}) {where} and the TPUs are in {site.region}. Every member's weights pass "
        f"through it at about ${rate:.2f} a GiB: ${rate * daily_gib:,.0f} a day if {members} members average "
        "the smallest GPT-2 once a minute"
    )
    _object(site, problem, f"run this on a VM in {site.region}", allowed)


def _object(site: Site, problem: str, hint: str, allowed: bool) -> None:
    if not allowed:
        raise UserError(problem, hint=f"{hint}, or accept the cost with --allow_cross_region")
    site.warn(problem)
