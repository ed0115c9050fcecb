"""The default head of `DiffusionClassifier`: ridge-penalised logistic regression.

On the k standardised diffusion coordinates it minimises Σ w · log loss + (alpha/2) ‖coef‖², as
scikit-learn's `LogisticRegression(C=1/alpha)` does. Two classes share one score (P = 1), and K > 2
classes have one each (P = K).

The solver is the library's preconditioned L-BFGS. Each evaluation of the objective is one *pass*
over the cached coordinates. A *point* is an array of P×(k + 1), with the intercepts last.

The preconditioner is the block diagonal of the Hessian: a (k + 1)×(k + 1) matrix for each score.
For two classes that is the whole Hessian. For more, its size grows with K, and not with K².

A *head* is the linear classifier on the coordinates. `method.py` fits it.
"""

from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from dask_rff.diffusion.head import ClassMoments, Head, HeadFit, LabelledCoordinates
from dask_rff.fit.losses import Logistic, Loss, Softmax
from dask_rff.linear.glm.lbfgs import Evaluation, InverseHessian, minimise_lbfgs
from dask_rff.numerics.reduction import Reduction
from dask_rff.utils.arrays import Array, row_slices

# The solver stops when it estimates the root mean square error of the log-odds to be below this.
_TOLERANCE = 1e-7
# A larger estimated error at the end is worth a warning. A heuristic.
_MAX_UNREPORTED_ERROR = 1e-4
# A safeguard. Fits take tens of passes, or about a hundred for many separable classes.
_MAX_PASSES = 2000
# The temporary arrays of a batch of rows have about this many entries, or 1 MiB. A heuristic.
_N_ENTRIES_PER_BATCH = 2**17
# Added to a block that is scaled to a unit diagonal, so that it is invertible despite rounding.
_JITTER = 1e-12
# The least Hessian of a unit of weight. It keeps divisions finite if all probabilities saturate.
_MIN_MEAN_HESSIAN = 1e-30


def fit_penalized_head(
    rows: Reduction[LabelledCoordinates],
    moments: ClassMoments,
    *,
    alpha: float,
    eps: float,
    penalties: Array | None,
) -> HeadFit:
    """Minimise the penalised log loss. `eps` is the floor of the standard deviations.

    Any `penalties` (k) multiply `alpha` for each coordinate. They are folded into the head's scale.
    """
    total_weight = float(moments.class_weights.sum())
    priors = moments.class_weights / total_weight
    is_binary = len(priors) == 2
    loss = Logistic() if is_binary else Softmax()
    # The population standard deviation, as in scikit-learn's `StandardScaler`.
    scale = moments.standard_deviations(ddof=0, eps=eps)
    if penalties is not None:
        scale = scale * np.sqrt(penalties)
    objective = _PenalizedLogLoss(rows, loss, moments.mean, scale, alpha, total_weight)

    # Start from the best model without coordinates, which predicts the priors.
    intercepts = loss.link(np.clip(priors[1:] if is_binary else priors, *loss.mean_range))
    start = np.column_stack([np.zeros((len(intercepts), len(scale))), intercepts])
    descent = minimise_lbfgs(objective, start, _TOLERANCE, _MAX_PASSES)

    has_converged = descent.error <= _MAX_UNREPORTED_ERROR
    if has_converged:
        outcome = "converged"
    else:
        outcome = f"did not converge in {descent.n_evaluations} steps. Raise alpha"
    coef = descent.point[:, :-1].copy()
    intercepts = descent.point[:, -1].copy()
    head = Head(
        kind="penalized",
        reason=f"The penalised logistic regression {outcome}.",
        coef=coef[0] if is_binary else coef,
        intercept=float(intercepts[0]) if is_binary else intercepts,
        center=moments.mean,
        scale=scale,
    )
    return HeadFit(head, needs_warning=not has_converged)


@dataclass(frozen=True, eq=False)
class _LossSums:
    """The weighted log loss of some rows, and its derivatives. Those of two blocks add up."""

    value: float
    # By each coefficient and intercept: P×(k + 1).
    gradient: Array
    # The second derivative by each score, summed over the rows (P).
    total_hessians: Array
    # The diagonal blocks of the Hessian, P×(k + 1)×(k + 1), if they were asked for.
    hessian_blocks: Array | None

    def __add__(self, other: "_LossSums") -> "_LossSums":
        hessian_blocks = None
        if self.hessian_blocks is not None and other.hessian_blocks is not None:
            hessian_blocks = self.hessian_blocks + other.hessian_blocks
        return _LossSums(
            value=self.value + other.value,
            gradient=self.gradient + other.gradient,
            total_hessians=self.total_hessians + other.total_hessians,
            hessian_blocks=hessian_blocks,
        )


def _sum_log_loss(
    block: LabelledCoordinates,
    *,
    loss: Loss,
    center: Array,
    scale: Array,
    point: Array,
    with_hessian_blocks: bool,
) -> _LossSums:
    """Return the sums of one block of rows at this point. This is what each task runs."""
    n_scores, n_terms = point.shape
    # The class to which each score belongs. Of two classes, only the case has one.
    scored_codes = np.arange(n_scores) if n_scores > 1 else np.array([1])
    value = 0.0
    gradient = np.zeros_like(point)
    total_hessians = np.zeros(n_scores)
    hessian_blocks = np.zeros((n_scores, n_terms, n_terms)) if with_hessian_blocks else None

    for batch in row_slices(len(block.weights), max(1, _N_ENTRIES_PER_BATCH // n_scores)):
        weights = block.weights[batch]
        design = np.ones((len(weights), n_terms), order="F")
        design[:, :-1] = (block.coordinates[batch] - center) / scale
        # Column-major arrays make the loss's sums over the classes quick.
        scores = (point @ design.T).T
        Y = (scored_codes[:, None] == block.class_codes[batch]).astype(float).T

        value += float((weights @ loss.value(Y, scores)).sum())
        gradient += (weights[:, None] * loss.gradient(Y, scores)).T @ design
        hessians = weights[:, None] * loss.hessian(Y, scores)
        total_hessians += hessians.sum(axis=0)
        if hessian_blocks is not None:
            for score in range(n_scores):
                hessian_blocks[score] += (design.T * hessians[:, score]) @ design
    return _LossSums(value, gradient, total_hessians, hessian_blocks)


@dataclass(frozen=True, eq=False)
class _PenalizedLogLoss:
    """The penalised loss as an `Objective` of the L-BFGS solver."""

    rows: Reduction[LabelledCoordinates]
    loss: Loss
    center: Array
    scale: Array
    alpha: float
    total_weight: float

    is_quadratic = False
    # The Hessian blocks are summed within a pass and are tiny, so they may be renewed at any step.
    passes_per_inverse = 1.0

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        """Return the value and the gradient in one pass, with the Hessian blocks if asked."""
        summarise = partial(
            _sum_log_loss,
            loss=self.loss,
            center=self.center,
            scale=self.scale,
            point=point,
            with_hessian_blocks=with_sample,
        )
        sums = self.rows.reduce("head", summarise, add)
        penalty_gradient = self._penalties * point
        value = sums.value + float(np.vdot(penalty_gradient, point)) / 2
        gradient = sums.gradient + penalty_gradient
        total_hessians = np.maximum(sums.total_hessians, _MIN_MEAN_HESSIAN * self.total_weight)
        return Evaluation(point, value, gradient, total_hessians, sums.hessian_blocks)

    def inverse(self, at: Evaluation) -> InverseHessian:
        """Return the function that multiplies a gradient by the inverses of the Hessian blocks."""
        # The solver hands back as `sample` whatever `evaluate` stored there.
        blocks = at.sample + np.diag(self._penalties)
        # The intercepts have no penalty, so only their floored Hessians keep these entries above 0.
        blocks[:, -1, -1] = at.curvature
        root_diagonals = np.sqrt(np.diagonal(blocks, axis1=1, axis2=2))
        scaling = root_diagonals[:, :, None] * root_diagonals[:, None, :]
        jitter = _JITTER * np.eye(len(self._penalties))
        inverse_blocks = np.linalg.inv(blocks / scaling + jitter) / scaling

        def precondition(gradient: Array) -> Array:
            step = np.einsum("pij,pj->pi", inverse_blocks, gradient)
            # The softmax ignores a shift that is common to all classes, and the minimum has none.
            return self.loss.minimum_norm(step)

        return precondition

    @property
    def _penalties(self) -> Array:
        """The penalty on each column of a point (k + 1): alpha, but 0 for the intercepts."""
        return np.append(np.full(len(self.scale), self.alpha), 0.0)
