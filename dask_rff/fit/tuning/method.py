"""The method of the self-tuning models: choose a whole model on the sample, and then update it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dask_rff.encoding import cells
from dask_rff.encoding.codes import Coded
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.runner import counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, draw_sample, placing_errors
from dask_rff.fit.job import Job
from dask_rff.fit.many_passes import piece_of
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.scoring import check_class_labels
from dask_rff.fit.summary import Plan
from dask_rff.fit.tuning import all_rows
from dask_rff.fit.tuning.calibration import Calibration
from dask_rff.fit.tuning.examples import Examples, Split
from dask_rff.fit.tuning.intervals import Noise
from dask_rff.fit.tuning.kernel import Kernel, width_for
from dask_rff.fit.tuning.recipe import Recipe, Tuned
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import RawRows, as_text
from dask_rff.maths.flaws import clipped
from dask_rff.maths.moments import require_weight
from dask_rff.predictor import Predictor
from dask_rff.solvers.by_passes import Problem
from dask_rff.solvers.grids.cells import MOST_CELLS
from dask_rff.solvers.losses import Bounded, Huber, Loss, Squared
from dask_rff.solvers.pieces import Piece, Responses, Survey
from dask_rff.solvers.settings import with_settings
from dask_rff.utils.arrays import Array, RowError

# The sample has at most so many rows, and of a wide table at most so many encoded numbers.
_SAMPLE_ROWS, _SAMPLE_NUMBERS, _FEWEST_SAMPLE_ROWS = 500_000, 2**25, 10_000
# Up to so many rows of every class are in the sample, however rare it is.
_ROWS_PER_CLASS, _MOST_CLASSES = 20, 1000
_KEPT_ROWS = 2000
# What tuning holds besides the sample: the features of its rows, and the matrices of the kernel.
_KERNEL_BYTES = 7 * 10**8


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was chosen on the sample."""

    job: Job
    tuned: Tuned
    # The loss as the user means it, with any delta, and how y becomes the fitted responses.
    loss: Loss
    responses: Responses
    bounds: tuple[float, float]
    noise: Noise | None
    validation: dict[str, Any]
    # The numbers of the sample's rows, their mean weight, and a few of them as they are encoded.
    sampled: Array
    unit: float
    rows: Array


@dataclass(frozen=True, eq=False)
class SelfTuning:
    """Its job opens with an encoder, and with a Nyström map that stands in for the chosen one."""

    loss: Loss
    n_components: int | None
    seed: int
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
        per_class = _ROWS_PER_CLASS * job.targets.labels
        return [
            RowDraw(size, self.seed, (*EVERY_INPUT, "folds"), purpose="tuning", per_class=per_class)
        ]

    def choose(self, job: Job, sample: Sample) -> Tuning:
        draw = sample.largest("tuning")
        assert draw is not None
        raw = sample.raw(numbers := sample.numbers_of(draw), draw.names)
        encoding = Coded.of(job.encoder.encoder._encoding, raw["X"])
        job = replace(job, dataset=replace(job.dataset, encoding=encoding))
        with placing_errors(numbers):
            weights = checked_weights(raw.get("sample_weight", np.ones(len(numbers))))
            rows = Rows(encoding(raw["X"]), raw["y"], weights)
            keys, piece = self._keys(raw), piece_of(job.targets, self.loss, rows)
        del raw
        require_weight(piece.weights.sum())
        loss, posed, responses = self._posed(job, piece)
        examples = Examples(piece.X, *responses.whole(piece), job.targets.labels, keys)
        unit, bounds = float(examples.weights.mean()), _natural_range(piece)
        if not examples.weights.all():
            examples = examples[np.flatnonzero(examples.weights)]
        examples = examples.without_copies()
        is_whole = draw.size >= job.dataset.X.shape[0]
        with counter(job.options.progress, "Tuning") as report:
            recipe = Recipe(
                encoding, posed, MOST_CELLS // (1 if is_whole else 2), self.seed, report
            )
            split = Split.of(self.split, examples, self._given_rows(job, encoding, responses))
            few, examples = (
                examples.X[:_KEPT_ROWS].copy(),
                split.examples[: split.blocks[split.n_fitted - 1, 1]],
            )
            del piece, rows
            report("length scales")
            D = self.n_components or width_for(len(examples), examples.Y.shape[1], posed)
            tuned = recipe.tuned(split, Kernel.learn(examples, encoding.plain.ranks, posed, D))
            observed, predicted = _in_units(responses, Bounded(loss.kept, *bounds))
            noise = None
            if not job.targets.labels:
                report("intervals")
                noise = Calibration(
                    replace(recipe, report=lambda _: None), tuned, examples, observed, predicted
                ).noise(bounds)
        constant = np.broadcast_to(posed.constant(examples.Y, examples.weights), tuned.scores.shape)
        score, baseline = (
            _metric(loss, posed, responses, tuned.held_out, own, predicted)
            for own in (tuned.scores, constant)
        )
        validation = {"metric": loss.metric, "score": score, "constant": baseline}
        validation |= {"n_rows": len(tuned.held_out), "split": self.split}
        tuned = tuned.without_rows()
        return Tuning(
            job, tuned, loss, responses, bounds, noise, validation, np.sort(numbers), unit, few
        )

    def solve(self, tuning: Tuning) -> tuple[Tuning, Fitted]:
        job, tuned, responses = tuning.job, tuning.tuned, tuning.responses
        found, n_passes = tuned.replay.frozen(), 0
        if found.grids and len(tuning.sampled) >= self.draws(job)[0].size < job.dataset.X.shape[0]:
            found, n_passes = all_rows.updated(
                job, tuned, tuning.loss, responses, tuning.sampled, tuning.unit
            )
        features = copy.copy(job.features).set_params(**tuned.kernel.settings)
        features._hold(tuned.kernel.feature_map, job.encoder.encoder)
        unit, targets = (
            np.reshape(responses.unit, (-1, 1)),
            replace(job.fitted_targets, classes=responses.classes),
        )
        coef, intercept = (
            unit * tuned.coef[:, :-1],
            unit[:, 0] * tuned.coef[:, -1] + responses.centre,
        )
        link = tuning.loss.kept if targets.labels else Bounded(tuning.loss.kept, *tuning.bounds)
        smooth = Predictor.of(
            job.dataset.encoding, features._map, coef, intercept, link, targets, "float64"
        )
        predictor = replace(
            smooth, cells=found.with_values((found.values * unit.T).astype(np.float32))
        )
        shown: dict[str, Any] = {"coef_": coef, "intercept_": intercept, "precision_": "float64"}
        shown |= {"alpha_": tuned.penalty * tuning.unit, "n_iter_": n_passes, "n_passes_": n_passes}
        if isinstance(tuning.loss, Huber):
            shown["delta_"] = np.squeeze(tuning.loss.delta)[()]
        return tuning, Fitted(predictor, features, shown)

    def _posed(self, job: Job, piece: Piece) -> tuple[Loss, Loss, Responses]:
        """Return the loss with any delta chosen, and the loss and responses that are fitted."""
        loss = self.loss
        if isinstance(loss, Huber):
            few = piece.rows(np.arange(min(len(piece.y), 3000)))
            plain = few._replace(X=few.X[:, : job.encoder.width])
            rough = Examples(plain.X, clipped(plain.y), plain.weights, False)
            kernel = Kernel.learn(rough, job.encoder.encoder._encoding.ranks, Squared(), 256)
            loss = with_settings(Problem(loss, 1.0), kernel.feature_map, plain, len(piece.y)).loss
        if piece.classes is not None and len(piece.classes) > _MOST_CLASSES:
            raise ValueError(
                f"y has {len(piece.classes):,} classes, and at most {_MOST_CLASSES:,} can be tuned "
                "for. If y is not an identifier, use KernelRidgeClassifier."
            )
        if piece.classes is not None and len(piece.classes) == len(piece.y) > 1:
            raise ValueError(
                "Tuning needs rows to hold out, but no two rows have the same label. If y is not "
                "an identifier, use AutoKernelRegressor."
            )
        with np.errstate(divide="ignore"):
            posed, responses = loss.posed(survey := Survey.of(piece), True)
        if responses.classes is not None:
            check_class_labels(responses.weighted_classes(survey))
        return loss, posed, responses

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

    def _given_rows(self, job: Job, encoding: Coded, responses: Responses) -> Examples | None:
        if self.validation is None:
            return None
        dataset, draw = replace(self.validation, encoding=encoding), self.draws(job)[0]
        rows = draw_sample(
            dataset, [draw := RowDraw(draw.size // 4, self.seed, EVERY_INPUT)], job.runner
        ).rows(draw)
        piece = piece_of(replace(job.targets, classes=responses.classes), self.loss, rows)
        return Examples(piece.X, *responses.whole(piece), job.targets.labels)


def _natural_range(piece: Piece) -> tuple[float, float]:
    """Return bounds that y seems unable to pass: zero, or an end at which many rows pile up."""
    ends = piece.y.min(), piece.y.max()
    low, high = (np.count_nonzero(piece.y == end) > 1 + len(piece.y) / 100 for end in ends)
    lowest = float(ends[0]) if low else 0.0 if ends[0] >= 0 else -np.inf
    return lowest, float(ends[1]) if high else np.inf


def _in_units(responses: Responses, link: Loss) -> tuple[Callable[[Array], Array], ...]:
    """Return what takes one output's responses, and its scores, to the units of y."""

    def observed(Y: Array) -> Array:
        return (Y * responses.unit + responses.centre)[:, 0]

    return observed, lambda scores: link.mean(observed(scores))


def _metric(
    loss: Loss,
    posed: Loss,
    responses: Responses,
    rows: Examples,
    scores: Array,
    predicted: Callable[[Array], Array],
) -> float:
    """Return the log loss, the Poisson deviance, the mean absolute error or the RMSE."""
    if loss.metric in ("log loss", "Poisson deviance"):
        terms = posed.value(rows.Y, scores).sum(axis=1) * (1 if rows.is_labelled else 2)
        return float(np.average(terms, weights=rows.weights))
    errors = np.abs(_in_units(responses, loss)[0](rows.Y) - predicted(scores))
    power = 2 if loss.is_quadratic else 1
    return float(np.average(errors**power, weights=rows.weights) ** (1 / power))
