"""Rough fits that are tried on rows unlike their own: of other levels, and of later dates."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_rff.encoding.codes import Coded
from dask_rff.engine.threads import in_threads
from dask_rff.fit.tuning.examples import Examples
from dask_rff.fit.tuning.recipe import Recipe, Tuned
from dask_rff.solvers.forecast import Forecast
from dask_rff.utils.arrays import Array

# A column of so many levels is likely to have new ones. So many such columns are tried.
_MANY_LEVELS, _MOST_COLUMNS = 15, 2
# Models are fitted up to these quantiles of a date, and tried on all that follows.
_CUTS = (0.5, 0.65, 0.8)
_FEWEST_ROWS, _MOST_ROWS, _MOST_TRIED, _N_FOLDS = 60, 20_000, 5000, 3
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


class Tried(NamedTuple):
    # The encoded column in which the rows are unlike those of the fit.
    column: int
    rows: Examples
    scores: Array
    # For dates, each row's seconds past the last of its fit.
    ahead: Array | None = None

    @property
    def cuts(self) -> Array:
        """For dates, the last date of each row's fit, in whole seconds."""
        return np.rint(self.rows.X[:, self.column] - self.ahead)


@dataclass(frozen=True, eq=False)
class Backtests:
    recipe: Recipe
    tuned: Tuned
    examples: Examples

    def level_columns(self) -> list[int]:
        counts = {j: len(pd.unique(self.examples.X[:, j])) for j in self._codes("level")}
        many = (j for j in counts if counts[j] >= _MANY_LEVELS)
        return sorted(many, key=lambda j: -counts[j])[:_MOST_COLUMNS]

    def date_columns(self, preferred: int | None) -> list[int]:
        """Return the time of this input column, or else of the date that the kernel heeds most."""
        sources, lengths = self.recipe.encoding.sources, self.tuned.kernel.settings["length_scales"]
        own = {
            j: sources.index((sources[j][0], ""))
            for j in self._codes("time")
            if (sources[j][0], "") in sources
        }
        return sorted(own, key=lambda j: (sources[j][0] != preferred, lengths[own[j]]))[:1]

    def unseen(self, column: int) -> Tried:
        folds, sources = (
            pd.factorize(self.examples.X[:, column])[0] % _N_FOLDS,
            self.recipe.encoding.sources,
        )
        own = [j for j, (source, _) in enumerate(sources) if source == sources[column][0]]

        def tried(fold: int) -> tuple[Examples, Array]:
            rows = self.examples[_spaced(folds == fold, _MOST_TRIED)]
            # This is how a level that the encoder never saw comes out.
            rows.X[:, own] = 0
            return rows, self._quick(folds != fold)(rows.X)

        (first, *others), scores = zip(*in_threads(tried, range(_N_FOLDS)), strict=True)
        return Tried(column, sum(others, first), np.vstack(scores))

    def later(self, column: int) -> tuple[Forecast, Tried] | None:
        """Return the forecast that would have done best from earlier dates, and how it did."""
        times, encoding = self.examples.X[:, column], self.recipe.encoding
        # A gap has the time -1.
        known = times[times != -1]
        cuts = [
            cut
            for cut in np.unique(np.quantile(known, _CUTS, method="lower"))
            if known.min() < cut < known.max()
        ]

        if not cuts:
            return None
        may_be_seasonal = _forecast_over(encoding, column, known.min(), cuts[0]).has_a_year
        kinds = (False, True) if may_be_seasonal else (False,)

        def tried(cut: float) -> tuple[Examples, Array, Array]:
            rows = self.examples[_spaced((times > cut) & (times != -1), _MOST_TRIED)]
            own, fit = _forecast_over(encoding, column, known.min(), cut), self._quick(times <= cut)
            terms = [replace(own, is_seasonal=kind).terms(fit, rows.X) for kind in kinds]
            return rows, np.array(terms), rows.X[:, column] - cut

        (first, *others), parts, ahead = zip(*in_threads(tried, cuts), strict=True)
        rows, terms = sum(others, first), np.concatenate(parts, axis=2)
        whole = _forecast_over(encoding, column, known.min(), known.max())

        def scores(own: Forecast) -> Array:
            return own.combined(terms[int(own.is_seasonal)])

        candidates = (
            replace(whole, is_seasonal=kind, trend=a, persistence=b)
            for kind, a, b in product(kinds, _SHARES, _SHARES)
        )
        loss = partial(self.recipe.loss.value, rows.Y)
        best = min(candidates, key=lambda own: rows.weights @ loss(scores(own)).sum(axis=1))
        return best, Tried(column, rows, scores(best), np.concatenate(ahead))

    def _quick(self, is_wanted: Array) -> Tuned:
        return self.recipe.quick(self.examples[_spaced(is_wanted, _MOST_ROWS)], self.tuned)

    def _codes(self, wanted: str) -> list[int]:
        encoding, is_long = self.recipe.encoding, len(self.examples) >= _FEWEST_ROWS
        own = (
            encoding.plain.width + i for i, (_, part) in enumerate(encoding.codes) if part == wanted
        )
        return sorted(own, key=encoding.ranks.__getitem__) * is_long


def _forecast_over(encoding: Coded, column: int, first: float, last: float) -> Forecast:
    """Return a forecast without drift, for a model that saw these times in this encoded column."""
    source, times = encoding.sources[column][0], np.linspace(first, last, 256)
    scale = encoding.columns[source].time  # type: ignore[attr-defined]
    return Forecast((column, encoding.sources.index((source, ""))), times, scale(times))


def _spaced(is_wanted: Array, most: int) -> Array:
    """Return the places of the wanted rows, or of an even selection if they are many."""
    places = np.flatnonzero(is_wanted)
    return places[:: 1 + len(places) // most]
