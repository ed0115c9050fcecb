"""Load-time checks of a predictor, which is the frozen function in which a fit ends."""

from dask_rff.encoding.table import Encoding
from dask_rff.fit.losses import ClippedLink, Tweedie
from dask_rff.fit.predictor import Predictor
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_type,
)
from dask_rff.saving.checks.maps import require_classes, require_input_width


@layout_check(Tweedie)
def _tweedie(loss: Tweedie) -> None:
    require(1 < loss.power <= 2, f"the power of a Tweedie loss is {loss.power}")


@layout_check(Predictor)
def _predictor(predictor: Predictor) -> None:
    feature_map = predictor.feature_map
    targets = predictor.targets
    require(feature_map.raw is feature_map, "the map of a predictor is not a raw one")
    require(predictor.precision in ("float32", "float64"), "a predictor's precision is not real")
    n_scores, _ = require_array("coef", predictor.coef, (None, feature_map.n_components))
    require_array("the intercept", predictor.intercept, (n_scores,))
    require_optional_array("the basis", predictor.basis, (None, n_scores))

    n_outputs = predictor.n_outputs
    require(n_scores and n_outputs, "a predictor has no outputs")
    require_classes(targets.classes, n_outputs)
    require(n_outputs == 1 or not targets.flat, "a vector y has several outputs")
    require(targets.names is None or len(targets.names) == n_outputs, "an output lacks its name")
    if isinstance(predictor.link, ClippedLink):
        require(not isinstance(predictor.link.inner, ClippedLink), "a link is bounded twice")
        require_per_output("the lower bound", predictor.link.lowest, n_outputs)
        require_per_output("the upper bound", predictor.link.highest, n_outputs)

    # A self-tuning model appends codes to the plain encoding, which the feature map does not see.
    encoding = getattr(predictor.encoding, "plain", predictor.encoding)
    require_type("the encoding", encoding, Encoding | None)
    if encoding is not None:
        require_input_width(feature_map, encoding.width)
