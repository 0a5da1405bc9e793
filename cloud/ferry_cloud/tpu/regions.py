"""The region guard. Traffic between regions is billed by the byte, and training moves a great many."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from ferry_cloud.tpu import names
from ferry_cloud.tpu.interface import CloudError
from ferry_cloud.tpu.zone import Zone, region_of
from ferry_core.errors import UserError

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


def check_command(zone: Zone, words: Sequence[str], allowed: bool) -> None:
    """Check every bucket that a command line mentions."""
    mentioned = [found for word in words for found in re.findall(r"gs://[a-z0-9][-_.a-z0-9]+[a-z0-9]", word)]
    for bucket in dict.fromkeys(map(names.bucket, mentioned)):
        try:
            location = zone.retrying(functools.partial(zone.cloud.bucket_location, bucket))
        except CloudError as error:  # one may read the objects of a public bucket, but not its location
            zone.warn(f"cannot tell whether gs://{bucket} is in {zone.region}: {error}")
            continue
        if location is not None:
            check_bucket(zone, bucket, location, allowed)
        elif not zone.dry_run:
            raise UserError(f"there is no bucket gs://{bucket}", hint="see `ferry tpu bucket create --help`")


def check_bucket(zone: Zone, bucket: str, location: str, allowed: bool) -> None:
    if location != zone.region:
        rate, checkpoint = price(zone.region, location), 3 * WEIGHTS_GIB  # with Adam's two moments
        problem = (
            f"gs://{bucket} is in {location} and the TPUs are in {zone.region}. Traffic between them costs "
            f"about ${rate:.2f} a GiB: ${rate * checkpoint * 96:,.0f} a day for a checkpoint of the smallest "
            f"GPT-2 every 15 minutes, and ${rate * 100:,.0f} each time a worker reads 100 GiB of data"
        )
        _object(zone, problem, f"use a bucket in {zone.region}", allowed)


def check_coordinator(zone: Zone, address: str, members: int, allowed: bool) -> None:
    """Check this machine, known by the `address` at which the swarm's members will reach it."""
    if any(worker.internal_ip == address for tpu in zone.tpus.get() for worker in tpu.workers):
        return
    found = [region_of(name) for name in zone.retrying(lambda: zone.cloud.zones_of_machine(address))]
    if zone.region in found:
        return
    rate = price(zone.region, found[0] if found else None)
    daily_gib = WEIGHTS_GIB * members * 24 * 60 * (2 if found else 1)  # what enters Google Cloud is free
    where = f"is in {found[0]}" if found else f"is no VM of project {zone.cloud.project}"
    problem = (
        f"this machine ({address}) {where} and the TPUs are in {zone.region}. Every member's weights pass "
        f"through it at about ${rate:.2f} a GiB: ${rate * daily_gib:,.0f} a day if {members} members average "
        "the smallest GPT-2 once a minute"
    )
    _object(zone, problem, f"run this on a VM in {zone.region}", allowed)


def _object(zone: Zone, problem: str, hint: str, allowed: bool) -> None:
    if not allowed:
        raise UserError(problem, hint=f"{hint}, or accept the cost with --allow_cross_region")
    zone.warn(problem)
