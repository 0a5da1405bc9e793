from dataclasses import replace

import pytest

from ferry_graph.ops import OPS


@pytest.fixture
def plant(monkeypatch):
    def change(op, wrong):
        right = OPS[op].function
        monkeypatch.setitem(OPS, op, replace(OPS[op], function=lambda *a, **k: wrong(right(*a, **k))))

    return change
