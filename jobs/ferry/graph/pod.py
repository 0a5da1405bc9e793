"""A source on a pod. The first host alone reads it, and each device is sent only its rows.

The other hosts step through batches of zeros that take no memory, since they need only the shapes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferry.graph.sources import Positions, Source
from ferry.runs.hosts import Host
from ferry_core.errors import JobFailed, UserError
from ferry_graph import Step
from ferry_graph.runner import Batch

Item = tuple[Batch, Positions]
Vote = Callable[..., Sequence[bool]]

_ENDED, _FAILED = "ended", "failed"


@contextlib.contextmanager
def from_first_host(
    open_source: Callable[[], contextlib.AbstractContextManager[Source]], step: Step, host: Host, vote: Vote
) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        with host.together():
            source = stack.enter_context(open_source()) if host.is_first else Source(iter(()))
        coming = _with_news(step, source.items) if host.is_first else itertools.repeat((None, None))
        remaining, tokens = _first_hosts([source.remaining, source.tokens])
        yield replace(source, items=_announced(coming, vote), remaining=remaining, tokens=tokens)


def _with_news(step: Step, items: Iterator[Item]) -> Iterator[tuple[Any, Item | Exception | None]]:
    """Each item with what the other hosts must know of it, and then the end or the error, for ever."""
    try:
        for batch, place in items:
            step.feeds(batch)  # whose refusal of a value the others would not share
            yield {name: [x.shape, x.dtype.name] for name, x in batch.items()}, (batch, place)
    except (UserError, JobFailed) as error:
        yield from itertools.repeat((_FAILED, error))
    yield from itertools.repeat((_ENDED, None))


def _announced(coming: Iterator[tuple[Any, Item | Exception | None]], vote: Vote) -> Iterator[Item]:
    """The hosts learn a step early whether there will be news. So while shapes stay, none waits for its devices."""
    vote(True)
    for (news, item), (next_news, _) in itertools.pairwise(coming):
        if vote(next_news != news)[0]:
            heard = _first_hosts(news)
            vote(next_news != news)  # a vote that carries drops the next ballot
        if isinstance(item, Exception):
            raise item
        if heard == _FAILED:
            raise JobFailed("host 0 could not read a batch, and its log says why")
        if heard == _ENDED:
            return
        yield item or ({name: np.broadcast_to(np.zeros((), x[1]), x[0]) for name, x in heard.items()}, {})


def _first_hosts(value: Any) -> Any:
    from ferry_jax import pod

    return json.loads(pod.broadcast(json.dumps(value).encode()))
