"""Time torchens beside its peers, in one run, and print Markdown tables."""

import argparse
from pathlib import Path

import numpy as np
from harness import Result, describe_machine, mean_result, measure, print_row, warm_up
from suites import SUITES, Suite
from tables import GENERATED, splits

_RATIOS = ("fit", "predict", "one_row", "loss", "memory", "size")
_TIED_LOSS = 0.002  # Or the ratio of two log losses near zero would decide the mean.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--data", type=Path, help="the public tables; without it, generated only")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tables", nargs="+", help="run these tables only")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="leave peers out")
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.suites:
        suite = SUITES[name]
        tables = [t for t in arguments.tables or suite.tables if arguments.data or t in GENERATED]
        models = {peer: make for peer, make in suite.models.items() if peer not in arguments.skip}
        for n_threads in arguments.threads if tables else ():
            print(f"\n## {name}, {n_threads} thread(s)\n")
            run(suite._replace(tables=tables, models=models), arguments.data, n_threads)


def run(suite: Suite, folder: Path | None, n_threads: int) -> None:
    print_row(["table", "model", *Result._fields])
    print_row(["---"] * (2 + len(Result._fields)))
    by_table = []
    for table in suite.tables:
        found: dict[str, list[Result]] = {name: [] for name in suite.models}
        for split in splits(table, folder, as_frame=suite.is_untuned):
            if not by_table or not (suite.is_untuned or any(found.values())):
                warm_up(next(iter(suite.models.values()))(split, n_threads), split)
            is_alone = len(split.y) >= 8000 and not suite.is_untuned
            for name, make in suite.models.items():
                found[name].append(measure(make(split, n_threads), split, repeat=is_alone))
        by_table.append([mean_result(results) for results in found.values()])
        for name, result in zip(found, by_table[-1], strict=True):
            print_row([table, name, *result])
    if len(suite.models) > 1:
        summarise(np.array(by_table), list(suite.models)[1:])


def summarise(results: np.ndarray, peers: list[str]) -> None:
    """From (tables, models, fields): each peer over the first model, so above 1 favours that."""
    print("\nGeometric mean of peer / ours (worst table); the mean of our score less theirs.\n")
    print_row(["peer", *_RATIOS, "score"])
    print_row(["---"] * (2 + len(_RATIOS)))
    ours, score = results[:, 0], Result._fields.index("score")
    rows = dict(zip(peers, results[:, 1:].swapaxes(0, 1), strict=True))
    if len(peers) > 1:
        rows["best on each table"] = best = results[:, 1:].min(1)
        best[:, score] = results[:, 1:, score].max(1)
    for peer, theirs in rows.items():
        cells = []
        for field in map(Result._fields.index, _RATIOS):
            ratios = theirs[:, field].clip(1e-6) / ours[:, field].clip(1e-6)
            if Result._fields[field] == "loss":
                ratios[abs(theirs[:, field] - ours[:, field]) <= _TIED_LOSS] = 1.0
            cells.append(f"{np.exp(np.log(ratios).mean()):.3f} ({ratios.min():.2f})")
        print_row([peer, *cells, f"{(ours - theirs)[:, score].mean():+.2f}"])


if __name__ == "__main__":
    main()
