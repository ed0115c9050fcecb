"""The compiled recursion of Holt-Winters smoothing, in the kernel language of docs/kernels.md.

No index is checked, so only `smoothing.py` calls it.
"""

from dask_rff.numerics.simd.code import Code
from dask_rff.numerics.simd.values import Pointer, Value

# The columns of a table of states. Saved models hold such tables, so their order is fixed.
LEVEL, TREND, DRIFT, MEAN_ERROR, COUNT, PERIOD = range(6)
# The limit on an error in mean errors; the latest outliers in a row, with their sign; and the
# observations since the level last shifted.
CLIP, RUN, SINCE_SHIFT = range(6, 9)
# An observation's usual weight, and how the values are scaled.
WEIGHT, UNIT, IS_LOG = range(9, 12)
N_COLUMNS = 12
# After a longer gap, any damped trend has died away.
_MAX_DAMPED_PERIODS = 500
# The mean error follows about the latest 25 periods. Its first guess counts as 5.
_MEAN_ERROR_RATE = 0.04
_PRIOR_ERRORS = 5.0
# At a rate of 1, a saved level would be the value of one row.
_MAX_LEVEL_RATE = 0.95
# One outlier counts as at most this many of its limit in the mean error.
_MAX_ERROR_OVER_LIMIT = 2.0


def smooth(
    code: Code,
    states: Pointer,
    seasons: Pointer,
    season_length: Value,
    rates: Pointer,
    bounds: Pointer,
    n_series: Value,
    gaps: Pointer,
    slots: Pointer,
    values: Pointer,
    gains: Pointer,
    history: Pointer,
    lookup_bounds: Pointer,
    lookup_slots: Pointer,
    lookup_seasons: Pointer,
) -> None:
    """Move each series' row of `states` and of `seasons` through its observations.

    `rates` holds α, β, γ, φ and the outliers in a row that make a shift. Series s has the
    observations from `bounds[s]` to `bounds[s + 1]`. Each has the periods since the one before, a
    slot in the season, a value, and a gain from 0 to 1.

    `history` (n×4) receives each observation's one-step error, and then the level, the trend and
    the mean error after it. The season at that moment goes to `lookup_seasons`, for the entries of
    `lookup_slots` from `lookup_bounds[i]` to `lookup_bounds[i + 1]`.
    """
    alpha, beta, gamma, phi, patience = (rates[i] for i in range(5))
    with code.loop(0, n_series) as series:
        state = states + series * N_COLUMNS
        season = seasons + series * season_length
        with code.loop(bounds[series], bounds[series + 1]) as i:
            moving = [state[LEVEL] + state[DRIFT] * gaps[i].to_float64(), state[TREND]]
            with code.loop(0, gaps[i].at_most(_MAX_DAMPED_PERIODS), carried=moving):
                moving[1] *= phi
                moving[0] += moving[1]
            level, trend = moving
            error = values[i] - level - season[slots[i]]

            # An outlier is clipped, unless it follows one of its sign.
            is_later = state[COUNT] > 0.0
            limit = state[CLIP] * state[MEAN_ERROR]
            sign = (error > 0.0).select(code.real(1.0), -1.0)
            run = (is_later & (abs(error) > limit)).select(
                (sign * state[RUN]).at_least(0.0) + 1.0, 0.0
            )
            is_trusted = ~is_later | (run > 1.0)
            step = is_trusted.select(error, error.at_most(limit).at_least(0.0 - limit)) * gains[i]
            # After a long run the level has shifted, and starts again as the mean of its values.
            is_settled = is_later & (run < patience)
            since_shift = is_settled.select(state[SINCE_SHIFT] + 1.0, 1.0)
            level_rate = is_later.select(
                alpha.at_least(1.0 / since_shift).at_most(_MAX_LEVEL_RATE), 1.0
            )
            state[LEVEL] = level + level_rate * step
            state[TREND] = trend + is_settled.select(alpha * beta * step, 0.0)
            # A run of outliers is of no one slot.
            season[slots[i]] += (run < 2.0).select(gamma * (1.0 - level_rate) * step, 0.0)

            state[COUNT] += 1.0
            size = abs(error).at_most(limit * _MAX_ERROR_OVER_LIMIT)
            size_rate = (1.0 / (state[COUNT] + _PRIOR_ERRORS)).at_least(_MEAN_ERROR_RATE) * gains[i]
            state[MEAN_ERROR] += is_later.select(size_rate * (size - state[MEAN_ERROR]), 0.0)
            state[RUN] = is_settled.select(sign * run, 0.0)
            state[SINCE_SHIFT] = since_shift

            history[i * 4] = error
            for offset, column in enumerate((LEVEL, TREND, MEAN_ERROR), start=1):
                history[i * 4 + offset] = state[column]
            with code.loop(lookup_bounds[i], lookup_bounds[i + 1]) as lookup:
                lookup_seasons[lookup] = season[lookup_slots[lookup]]
