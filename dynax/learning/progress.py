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


@contextlib.contextmanager
def watching(searches: int, progress: bool | None) -> Iterator[Watcher]:
    """A function that shows a record: the iterations of one search, or how many have ended.

    Searches may come in several records, one after another.
    """
    alone = searches == 1
    with tqdm(
        desc="Fitting",
        total=None if alone else searches,
        unit=" iterations" if alone else " fits",
        disable=None if progress is None else not progress,
        leave=False,
        miniters=0,
    ) as bar:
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
