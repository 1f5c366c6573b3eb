"""Progress bars, which stay silent unless someone is watching."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

from tqdm import TqdmWarning

from dynax.learning.record import Record

# A notebook without widgets gets a text bar, and needs no telling at every import.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

Watcher = Callable[[Record], None]


def progress_bar(title: str, total: int | None, progress: bool | None, unit: str = "it") -> tqdm:
    """A bar that shows if `progress` is true, or if it is None in a terminal or a notebook."""
    silent = None if progress is None else not progress
    return tqdm(desc=title, total=total, unit=unit, disable=silent, leave=False, miniters=0)


@contextlib.contextmanager
def watching(searches: int, progress: bool | None) -> Iterator[Watcher]:
    """A function that shows a record: the iterations of one search, or how many have ended.

    Searches may come in several records, one after another.
    """
    alone = searches == 1
    total, unit = (None, " iterations") if alone else (searches, " fits")
    with progress_bar("Fitting", total, progress, unit) as bar:
        latest, earlier = None, 0

        def watch(record: Record) -> None:
            nonlocal latest, earlier
            if bar.disable:
                return
            if latest is not None and latest is not record:
                earlier += len(latest.running)
            latest = record
            if alone:
                bar.set_postfix_str(f"best {-record.points.loss[0]:.4f}", refresh=False)
            done = record.iterations[0] if alone else earlier + (~record.running).sum()
            bar.update(int(done) - bar.n)

        yield watch
