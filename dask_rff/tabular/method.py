"""The method of the self-tuning models: choose a whole model on the sample, and then update it."""

import copy
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd

from dask_rff.encoding import cells
from dask_rff.encoding.estimator import EncoderSpec
from dask_rff.encoding.learning import require_columns
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.runner import counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, draw_sample, placing_errors
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss, Squared
from dask_rff.fit.pieces import Piece, Responses
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import RawRows, as_text
from dask_rff.linear.glm.hyperparameters import with_settings
from dask_rff.linear.glm.method import piece_of
from dask_rff.linear.glm.objective import Problem
from dask_rff.numerics.flaws import clipped
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.trials import trial_responses
from dask_rff.tabular import remaining_rows as all_rows
from dask_rff.tabular.backtests import Backtests, Tried
from dask_rff.tabular.cells.predictor import MOST_CELLS
from dask_rff.tabular.clock import Clock
from dask_rff.tabular.columns.codes import Coded
from dask_rff.tabular.columns.identifiers import with_subjects
from dask_rff.tabular.columns.text import with_words
from dask_rff.tabular.ensemble import Recipe, Tuned
from dask_rff.tabular.examples import Examples, Split
from dask_rff.tabular.forecasts.missing_dates import Undated
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.tabular.held_out import HeldOutRows
from dask_rff.tabular.intervals.calibration import Calibration
from dask_rff.tabular.intervals.predictor import Noise
from dask_rff.tabular.kernel.selection import Kernel, width_for
from dask_rff.tabular.remaining_rows import Evidence
from dask_rff.tabular.target_transform import Posing
from dask_rff.utils.arrays import Array, RowError

# The sample has at most so many rows, and of a wide table at most so many encoded numbers.
_SAMPLE_ROWS, _SAMPLE_NUMBERS, _FEWEST_SAMPLE_ROWS = 500_000, 2**25, 10_000
# Up to so many rows of every class are in the sample, however rare it is.
_ROWS_PER_CLASS = 20
_KEPT_ROWS, _KEPT_PREDICTIONS = 2000, 2**16
# Under a time limit, the sample has at most so many rows for each second.
_ROWS_PER_SECOND = 30_000
# What tuning holds besides the sample: the features of its rows, and the matrices of the kernel.
_KERNEL_BYTES = 7 * 10**8
# So many standard errors are no chance.
_SURE = 4.0


@dataclass(frozen=True, eq=False)
class Tuning:
    """A whole model, as it was chosen on the sample."""

    job: Job
    fitted: Fitted
    evidence: Evidence
    noises: tuple[Noise, ...]
    validation: dict[str, Any]
    held_out: HeldOutRows
    # The numbers of the sample's rows, and a few of them as they are encoded.
    sampled: Array
    rows: Array


@dataclass(frozen=True, eq=False)
class SelfTuning:
    """Its job opens with an encoder, and with a Nyström map that stands in for the chosen one."""

    loss: Loss
    n_components: int | None
    seed: int
    clock: Clock
    # "random"; "groups" or "time", by the input "folds" or by a column of X; or "given" rows.
    split: str = "random"
    key_column: int | None = None
    validation: Any = None

    def plan(self, job: Job) -> Plan:
        size, n_rows = self.draws(job)[0].size, job.dataset.n_rows
        held = min(size, n_rows or size)
        memory = all_rows.memory_of(
            job, 28 * held * job.encoder.width + min(_KERNEL_BYTES, 3e4 * held)
        )
        if memory.shortfall:
            raise MemoryError(f"Tuning on {held:,} rows {memory.shortfall}. Use fewer columns.")
        D = self.n_components or width_for(held, 1, self.loss)
        plan = job.plan(memory, "float64", self.draws(job), reads=int(held != n_rows))
        return replace(plan, n_components=D)

    def draws(self, job: Job) -> list[RowDraw]:
        # The encoder's width is a guess from the types, which would differ by the form of a table.
        width = 4 * job.dataset.X.shape[1]
        size = min(max(_SAMPLE_NUMBERS // width, _FEWEST_SAMPLE_ROWS), _SAMPLE_ROWS)
        size = int(min(size, max(_ROWS_PER_SECOND * self.clock.limit, _FEWEST_SAMPLE_ROWS)))
        per_class = _ROWS_PER_CLASS * job.targets.labels
        return [
            RowDraw(size, self.seed, (*EVERY_INPUT, "folds"), purpose="tuning", per_class=per_class)
        ]

    def fit_sample(self, job: Job, sample: Sample) -> Tuning:
        if self.clock.left <= 0:
            raise ValueError(
                f"time_limit={self.clock.limit:g} is too short for one pass over the rows, which "
                f"took {self.clock.limit - self.clock.left:.2g} seconds. Raise it."
            )
        [draw] = self.draws(job)
        with placing_errors(numbers := sample.numbers_of(draw)):
            job, posing, examples = self._examples(job, sample.raw(numbers, draw.names), numbers)
        encoding: Any = job.dataset.encoding
        unit, is_whole = float(examples.weights.mean()), draw.size >= job.dataset.X.shape[0]
        examples = (
            examples[np.flatnonzero(examples.weights)] if not examples.weights.all() else examples
        )
        few, weight = examples.X[:_KEPT_ROWS].copy(), float(examples.weights.sum() / unit)
        split = Split.of(
            self.split, examples.without_copies(), self._given_rows(job, posing.responses)
        )
        examples = split.examples[: split.blocks[split.n_fitted - 1, 1]]
        with counter(job.options.progress, "Tuning") as report:
            most_cells = MOST_CELLS // (1 if is_whole else 2)
            recipe = Recipe(encoding, posing.posed, most_cells, self.seed, self.clock, report)
            tuned = self._tuned(recipe, split, Undated.of(encoding, examples))
            report("forecasts and intervals")
            quiet = replace(recipe, report=lambda _: None)
            forecast, backtests = self._backtests(Backtests(quiet, tuned, examples))
            if forecast is not None:
                tuned = self._as_forecast(tuned, forecast, backtests[0], posing.posed)
            calibration = Calibration(tuned, examples, backtests, posing.observed, posing.predicted)
            noises = tuple(starmap(calibration.noise, enumerate(posing.bounds)))
        fitted = _fitted(job, tuned, posing, forecast, unit)
        evidence = Evidence(
            posing.posed, posing.responses, unit, weight, tuned.penalty, tuned.replay.firmness()
        )
        validation = posing.validation(tuned, examples) | {"split": self.split}
        kept = slice(None, None, 1 + tuned.scores.size // _KEPT_PREDICTIONS)
        held_out = posing.held_out(tuned.held_out[kept], tuned.scores[kept])
        return Tuning(job, fitted, evidence, noises, validation, held_out, np.sort(numbers), few)

    def fit_all_rows(self, tuning: Tuning) -> Tuning:
        if len(tuning.sampled) < self.draws(tuning.job)[0].size:
            return tuning
        predictor, evidence, n_passes = all_rows.updated(
            tuning.job, tuning.fitted.predictor, tuning.evidence, tuning.sampled, self.clock
        )
        shown = tuning.fitted.attributes | {"n_iter_": n_passes, "n_passes_": n_passes}
        return replace(
            tuning, fitted=Fitted(predictor, tuning.fitted.features, shown), evidence=evidence
        )

    def _tuned(self, recipe: Recipe, split: Split, undated: Undated) -> Tuned:
        split = replace(split, examples=undated.lightened(split.examples))
        tuned = recipe.tuned(split, self.n_components)
        if self.split == "time" and self.key_column is not None and _misses_a_shift(tuned, recipe):
            # Cuts that were chosen on the earlier rows cannot follow it. The scores stay theirs.
            again = recipe.tuned(Split.of("random", split.examples), self.n_components)
            tuned = replace(again, held_out=tuned.held_out, scores=tuned.scores)
        return replace(tuned, held_out=undated.lightened(tuned.held_out, -1))

    def _examples(
        self, job: Job, raw: dict[str, Any], row_numbers: Array
    ) -> tuple[Job, Posing, Examples]:
        """Learn the words and the codes, and return the sample's rows as they are fitted."""
        weights = checked_weights(raw.get("sample_weight", np.ones(raw["X"].shape[0])))
        require_weight(weights.sum())
        Y = trial_responses(raw["y"], job.targets, 32)
        time = self.key_column if self.split == "time" else None
        plain = with_subjects(job.encoder.encoder._encoding, raw["X"], Y, time)
        plain, word_scores = with_words(plain, raw["X"], Y, weights)
        require_columns(plain, len(weights))
        (encoder := copy.copy(job.encoder.encoder))._fitted_encoding = plain
        X = (encoding := Coded.of(plain, raw["X"], time))(raw["X"])
        for source, scores in word_scores.items():
            X[: len(scores), np.flatnonzero([own == source for own, _ in plain.sources])] = scores
        dataset = replace(job.dataset, encoding=encoding)
        job = replace(job, dataset=dataset, encoder=EncoderSpec(plain.width, encoder))
        piece = piece_of(job.targets, self.loss, Rows(X, raw["y"], weights))
        posing, keys = Posing.of(self._with_delta(job, piece), piece), self._keys(raw)
        keys = None if keys is None else keys[weights > 0]
        responses = posing.responses.whole(piece)
        examples = Examples(piece.X, *responses, job.targets.labels, keys, row_numbers[weights > 0])
        return job, posing, examples

    def _backtests(self, tests: Backtests) -> tuple[Forecast | None, list[Tried]]:
        """Return the forecast, and the trials by which the intervals of strange rows are set."""
        forecast, tried, seconds = None, [], 0.3 + 1e-4 * min(len(tests.examples), 20_000)
        for column in tests.date_columns(self.key_column):
            if self.clock.allows(seconds, "forecasts") and (found := tests.later(column)):
                forecast, tried = found[0], [found[1]]
        if tests.examples.is_labelled:
            return forecast, tried
        for column in tests.level_columns() + tests.trait_columns():
            if self.clock.allows(seconds, "intervals for unseen levels"):
                tried.append(tests.unseen(column))
        return forecast, tried

    def _as_forecast(self, tuned: Tuned, forecast: Forecast, tried: Tried, loss: Loss) -> Tuned:
        """Score later held-out rows by a forecast, since that is how new ones will be scored."""
        if self.split == "given" and (is_later := forecast.is_later(tuned.held_out.X)).any():
            scores = tuned.scores.copy()
            scores[is_later] = forecast(tuned, tuned.held_out.X[is_later])
            return replace(tuned, scores=scores)
        if self.split != "time":
            return tuned
        # The last backtest holds out the same dates, but its model is rough, so it may do worse.
        is_last = (cuts := np.asarray(tried.cuts)) == cuts.max()
        both = (tuned.held_out, tuned.scores), (tried.rows[is_last], tried.scores[is_last])
        errors = [np.average(loss.value(own.Y, f).sum(1), weights=own.weights) for own, f in both]
        rows, scores = both[int(np.argmin(errors))]
        return replace(tuned, held_out=rows, scores=scores)

    def _with_delta(self, job: Job, piece: Piece) -> Loss:
        if not isinstance(self.loss, Huber):
            return self.loss
        few = piece.rows(np.arange(min(len(piece.y), 3000)))
        plain = few._replace(X=few.X[:, : job.encoder.width])
        rough = Examples(plain.X, clipped(plain.y), plain.weights, False)
        kernel = Kernel.learn(rough, job.encoder.encoder._encoding.ranks, Squared(), 256)
        return with_settings(Problem(self.loss, 1.0), kernel.feature_map, plain, len(piece.y)).loss

    def _keys(self, raw: dict[str, Any]) -> Array | None:
        """Return each row's group or time as a number."""
        if self.split not in ("groups", "time"):
            return None
        if self.key_column is None:
            [column] = RawRows.of(pd.DataFrame({self.split: raw["folds"]})).columns
        else:
            column = RawRows.of(raw["X"]).columns[self.key_column]
        if self.split == "groups":
            return pd.factorize(as_text(column).fill_null("").to_numpy(zero_copy_only=False))[0]
        if (spelling := cells.spelling_of(column, "time", None)).family == "date":
            times = cells.read_dates(column, "time", spelling)[0]
        else:
            times = cells.read_numbers(
                column, "time", Spelling("number") if spelling.family == "text" else spelling
            )
        if np.isnan(times).any():
            raise RowError("time has a gap", int(np.isnan(times).argmax()), "Every row needs one.")
        return times

    def _given_rows(self, job: Job, responses: Responses) -> Examples | None:
        if self.validation is None:
            return None
        dataset, draw = replace(self.validation, encoding=job.dataset.encoding), self.draws(job)[0]
        draw = RowDraw(draw.size // 4, self.seed, EVERY_INPUT)
        sample = draw_sample(dataset, [draw], job.runner)
        row_numbers = sample.numbers_of(draw)
        try:
            with placing_errors(row_numbers):
                targets = replace(job.targets, classes=responses.classes)
                piece = piece_of(targets, self.loss, sample.rows(draw))
        except ValueError as error:
            raise ValueError(f"In the validation rows: {error}") from None
        return Examples(piece.X, *responses.whole(piece), job.targets.labels, None, row_numbers)


def _misses_a_shift(tuned: Tuned, recipe: Recipe) -> bool:
    """Whether the model is off to one side, beyond chance, on the rows that were held out."""
    rows = tuned.held_out[:: 1 + len(tuned.held_out) // _KEPT_ROWS]
    slopes = rows.weights[:, None] * recipe.loss.gradient(rows.Y, tuned(rows.X))
    return bool((np.abs(slopes.sum(axis=0)) > _SURE * np.linalg.norm(slopes, axis=0)).any())


def _fitted(
    job: Job, tuned: Tuned, posing: Posing, forecast: Forecast | None, unit: float
) -> Fitted:
    """Return the tuned model in the units of y. `unit` is the mean weight."""
    feature_map: Any = tuned.kernel.feature_map
    responses, features = (
        posing.responses,
        copy.copy(job.features).set_params(**tuned.kernel.settings),
    )
    # Predictions need no mixing, which would be most of a saved model.
    features._hold(replace(feature_map, root=None), job.encoder.encoder)
    sizes, targets = (
        np.reshape(responses.unit, (-1, 1)),
        replace(job.fitted_targets, classes=responses.classes),
    )
    coef, intercept = sizes * tuned.coef[:, :-1], sizes[:, 0] * tuned.coef[:, -1] + responses.centre
    smooth = Predictor.of(
        job.dataset.encoding, feature_map, coef, intercept, posing.link, targets, "float64"
    )
    sparse = tuned.cells.with_values((tuned.cells.values * sizes.T).astype(np.float32))
    shown: dict[str, Any] = {"coef_": coef, "intercept_": intercept, "precision_": "float64"}
    shown |= {"alpha_": tuned.penalty * unit, "n_iter_": 0, "n_passes_": 0}
    if isinstance(posing.loss, Huber):
        shown["delta_"] = np.squeeze(posing.loss.delta)[()]
    if forecast is not None:
        forecast = replace(forecast, jump=forecast.jump * sizes[:, 0])
    return Fitted(replace(smooth, cells=sparse, forecast=forecast), features, shown)
