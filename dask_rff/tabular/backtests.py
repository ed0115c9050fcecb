"""Rough fits that are tried on rows unlike their own: of other levels, and of later dates."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_rff.engine.threads import in_threads
from dask_rff.numerics.microaggregation import enclosing_range
from dask_rff.tabular.columns.codes import Coded
from dask_rff.tabular.columns.identifiers import MANY_LEVELS, Effects
from dask_rff.tabular.ensemble import Recipe, Tuned
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.forecasts.missing_dates import bulk_of, is_within
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.utils.arrays import Array

# So many columns of levels are tried.
_MOST_COLUMNS = 2
# A trait may mark subjects if the own effect of its values is this share of the held-out error.
_LEAST_EFFECT = 0.5
# Models are fitted up to these quantiles of a date, and tried on all that follows.
_CUTS = (0.5, 0.65, 0.8)
_FEWEST_ROWS, _MOST_ROWS, _MOST_TRIED, _N_FOLDS = 12, 20_000, 5000, 3
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Last year's level must do better by this factor. A jump is so many of the backtests' departures.
_SEASON_MARGIN, _JUMP = 1.02, 2.0


class Tried(NamedTuple):
    # The encoded column in which the rows are unlike those of the fit.
    column: int
    rows: Examples
    scores: Array
    # For dates, the last time of each row's fit, and that of the whole table.
    cuts: Array | None = None
    last: float = 0.0


@dataclass(frozen=True, eq=False)
class Backtests:
    recipe: Recipe
    tuned: Tuned
    examples: Examples

    def level_columns(self) -> list[int]:
        counts = {j: len(pd.unique(self.examples.X[:, j])) for j in self._codes("level")}
        many = (j for j in counts if counts[j] >= MANY_LEVELS)
        return sorted(many, key=lambda j: -counts[j])[:_MOST_COLUMNS]

    def trait_columns(self) -> list[int]:
        """Return the column of numbers, if any, that most marks subjects, as a height would."""
        rows, encoding = self.examples, self.recipe.encoding
        residuals = self.tuned.held_out.Y - self.recipe.loss.mean(self.tuned.scores)
        effects = {
            j: Effects.of(rows.X[:, j], rows.Y[:, 0])
            for j, (source, suffix) in enumerate(encoding.plain.sources)
            if encoding.columns[source].kind == "number" and not suffix
        }
        least = _LEAST_EFFECT * np.square(residuals[:, 0]).mean()
        marking = (j for j, own in effects.items() if own.are_of_subjects and own.own > least)
        return sorted(marking, key=lambda j: (-effects[j].own, encoding.ranks[j]))[:1]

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
        values, encoding = self.examples.X[:, column], self.recipe.encoding
        folds, source = pd.factorize(values)[0] % _N_FOLDS, encoding.sources[column][0]
        own = [j for j, (other, _) in enumerate(encoding.sources) if other == source]
        own = [] if encoding.columns[source].kind == "number" else own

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
        known = times[is_dated := is_within(times, bulk_of(times))]
        cuts = [
            cut
            for cut in np.unique(np.quantile(known, _CUTS, method="lower"))
            if known.min() < cut < known.max()
        ]
        if not cuts:
            return None
        may_be_seasonal = _forecast_over(encoding, column, known.min(), cuts[0]).has_a_year
        kinds = _kinds_of_forecast(encoding, column, may_be_seasonal)

        def tried(cut: float) -> tuple[Examples, Array, Array]:
            rows = self.examples[_spaced(is_dated & (times > cut), _MOST_TRIED)]
            own = _forecast_over(encoding, column, known.min(), cut)
            fit = self._quick(is_dated & (times <= cut))
            terms = [replace(own, **kind._asdict()).terms(fit, rows.X) for kind in kinds]
            return rows, np.array(terms), np.full(len(rows), cut)

        (first, *others), parts, ends = zip(*in_threads(tried, cuts), strict=True)
        rows, terms = sum(others, first), np.concatenate(parts, axis=2)
        first_time, last_time = enclosing_range(known)
        whole = _forecast_over(encoding, column, first_time, last_time)

        def terms_of(forecast: Forecast) -> Array:
            return terms[kinds.index(_Kind(forecast.is_seasonal, forecast.day_of_year))]

        def scores(forecast: Forecast) -> Array:
            return forecast.combined(terms_of(forecast))

        candidates = (
            replace(whole, **kind._asdict(), trend=a, persistence=b)
            for kind, a, b in product(kinds, _SHARES, _SHARES)
        )
        loss = partial(self.recipe.loss.value, rows.Y)

        def error(own: Forecast) -> float:
            return rows.weights @ loss(scores(own)).sum(axis=1) * _SEASON_MARGIN**own.is_seasonal

        best = min(candidates, key=error)
        seen = np.quantile(np.abs(best.departure(terms_of(best))), 0.95, axis=0)
        best = replace(best, jump=np.maximum(_JUMP * seen, self._noise()))
        return best, Tried(column, rows, scores(best), np.concatenate(ends), last_time)

    def _noise(self) -> Array:
        """Return how far noise alone would move the score of a few rows."""
        slopes, curvatures = self.recipe.loss.newton_terms(self.tuned.held_out.Y, self.tuned.scores)
        return np.sqrt(np.square(slopes).mean(axis=0)) / (2 * curvatures.mean(axis=0) + 1e-12)

    def _quick(self, is_wanted: Array) -> Tuned:
        return self.recipe.quick(self.examples[_spaced(is_wanted, _MOST_ROWS)], self.tuned)

    def _codes(self, wanted: str) -> list[int]:
        encoding, is_long = self.recipe.encoding, len(self.examples) >= _FEWEST_ROWS
        own = (
            encoding.plain.width + i for i, (_, part) in enumerate(encoding.codes) if part == wanted
        )
        return sorted(own, key=encoding.ranks.__getitem__) * is_long


class _Kind(NamedTuple):
    """The fields of a `Forecast` that say what it takes from a yearly season."""

    is_seasonal: bool
    day_of_year: int | None


def _kinds_of_forecast(encoding: Coded, column: int, may_be_seasonal: bool) -> list[_Kind]:
    """Return the kinds to try for the time in this encoded column, with the least season first."""
    day_of_year = encoding.sources[column][0], ":day of year"
    kinds = [_Kind(False, None)]
    if day_of_year in encoding.sources:
        kinds.insert(0, _Kind(False, encoding.sources.index(day_of_year)))
    if may_be_seasonal:
        kinds.append(_Kind(True, None))
    return kinds


def _forecast_over(encoding: Coded, column: int, first: float, last: float) -> Forecast:
    """Return a forecast without drift, for a model that saw these times in this encoded column."""
    source, times = encoding.sources[column][0], np.linspace(first, last, 256)
    own: Any = encoding.columns[source]
    scale = own.time if own.kind == "date" else own.scale
    return Forecast((column, encoding.sources.index((source, ""))), times, scale(times))


def _spaced(is_wanted: Array, most: int) -> Array:
    """Return the places of the wanted rows, or of an even selection if they are many."""
    places = np.flatnonzero(is_wanted)
    return places[:: 1 + len(places) // most]
