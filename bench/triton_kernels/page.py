"""The rows of the Triton benchmark as Markdown, for docs/performance.md and the terminal."""

from collections.abc import Callable

import tables
import targets
from results import Row, Rows, figure, ratio
from tables import show

_LARGE_BYTES = 128 * 2**20  # an output that is well past the GPU's cache

Measure = Callable[[Row], float | None]


def _share(peer: str, key: str = "us") -> Measure:
    return lambda row: ratio(figure(row, "flyback", key), figure(row, peer, key))


def _speed(peer: str, key: str = "us") -> Measure:
    return lambda row: ratio(figure(row, peer, key), figure(row, "flyback", key))


def _added_us(row: Row) -> float | None:
    ours, theirs = (figure(row, side, "us") for side in ("flyback", "aten"))
    return None if ours is None or theirs is None else ours - theirs


def _named(rows: Rows, kind: str) -> list[str]:
    return [name for name in rows if name.startswith(kind)] or [kind]


def verdicts(rows: Rows) -> str:
    def target(what: str, names: list[str], measure: Measure, bound: float, at_most: bool) -> targets.Record:
        return targets.each(what, targets.values_of(rows, names, measure), bound, at_most)

    products = _named(rows, "outer")
    large = [name for name in products if rows.get(name, {}).get("bytes", 0) >= _LARGE_BYTES]
    return tables.markdown(
        [
            target("Host time of a launch, share of the JIT's", ["launch"], _share("jit"), 1 / 3, True),
            target("First call in a new process, share of a cold JIT's", ["first call"], _share("jit"), 1 / 20, True),
            target("Kernel time, share of the JIT's", _named(rows, "kernel"), _share("jit"), 1.02, True),
            target("Large outer products, share of the fill rate", large, _speed("fill"), 0.9, False),
            target("Outer products on the GPU, speed over ATen's", products, _speed("aten"), 1, False),
            target("Outer products on the host, speed over ATen's", ["covered bmm"], _speed("aten"), 1, False),
            target("A bmm that declines, µs added", _named(rows, "declined"), _added_us, 2, True),
        ]
    )


def details(rows: Rows) -> list[tuple[str, str]]:
    def table(kinds: tuple[str, ...], sides: list[str], **more: Measure) -> str:
        return tables.markdown(
            [
                {"workload": name}
                | {f"{side} µs": show(figure(row, side, "us")) for side in sides}
                | {title.replace("_", " "): show(measure(row), "{:.3f}") for title, measure in more.items()}
                for name, row in rows.items()
                if name.startswith(kinds)
            ]
        )

    against_aten = {"speed_over_aten": _speed("aten")}
    return [
        ("Beside Triton's JIT", table(("launch", "first", "kernel"), ["jit", "flyback", "aten"], share=_share("jit"))),
        ("`bmm` on the host", table(("covered", "declined"), ["aten", "flyback"], added_µs=_added_us)),
        (
            "Outer products, B x M x N",
            table(("outer",), ["fill", "aten", "flyback"], share_of_fill_rate=_speed("fill"), **against_aten),
        ),
    ]
