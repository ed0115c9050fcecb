"""The bounds within which layers are fitted: rows in a task, tasks in a layer, and their memory.

All follow from the table's shape, and none from the machine. There are P outputs.
"""

import math
from dataclasses import dataclass, replace

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.spans import TaskSize
from dask_rff.tabular.cells.predictor import MAX_CELLS
from dask_rff.tabular.grid_passes import grid_pass_needs
from dask_rff.tabular.regions.predictor import MAX_BYTES

# The documented limit on the rows of any task. The cuts of trees aim at half as many.
MAX_TASK_ROWS = 2**19
# Wide rows, or many outputs, lower that limit so that a task takes no more than this: 400 MB.
_MAX_TASK_BYTES = 4 * 10**8
# The documented limit on the tasks of a layer. Beyond it, each layer draws its own rows.
MAX_TASKS = 256
# One layer may take this share of the room that is left, so that several more fit after it.
_LAYER_SHARE = 0.25
# A task that boosts holds a row's bins three times, and about this many float64 for each output
# and besides.
_BYTES_PER_AXIS = 12
_ARRAYS_PER_OUTPUT = 12
_OTHER_ARRAYS = 16
# Whatever its rows, it also holds its cached grids, its histograms and the model so far.
_FIXED_TASK_BYTES = 10**8
# A task that reads holds its encoded rows in float64, and a copy of those that are fitted.
_BYTES_PER_ENCODED_VALUE = 16
# A generous estimate of what all layers together store for each row.
_MODEL_BYTES_PER_ROW = 100


@dataclass(frozen=True)
class Limits:
    """The shape of the cached rows, and the room that the model has left."""

    n_rows: int
    n_axes: int
    n_outputs: int
    free_bytes: int = MAX_BYTES

    @property
    def working_bytes_per_row(self) -> int:
        n_arrays = _ARRAYS_PER_OUTPUT * self.n_outputs + _OTHER_ARRAYS
        return _BYTES_PER_AXIS * self.n_axes + 8 * n_arrays

    @property
    def max_task_rows(self) -> int:
        return min(MAX_TASK_ROWS, _MAX_TASK_BYTES // self.working_bytes_per_row)

    @property
    def n_tasks(self) -> int:
        """The number of tasks that a layer of trees aims at."""
        return min(math.ceil(2 * self.n_rows / self.max_task_rows), MAX_TASKS)

    @property
    def cell_bytes(self) -> int:
        """A leaf has its values and a split, and a grid's cell has its values and a key."""
        return 4 * self.n_outputs + 8

    @property
    def layer_bytes(self) -> int:
        return int(_LAYER_SHARE * self.free_bytes)

    @property
    def max_grid_cells(self) -> int:
        """The room of a layer of grids."""
        return min(MAX_CELLS // self.n_outputs, self.layer_bytes // self.cell_bytes)

    @property
    def needs_of_grid_passes(self) -> MemoryNeeds:
        return grid_pass_needs(self.max_grid_cells * self.n_outputs)

    @property
    def span_size(self) -> TaskSize:
        """The size of the tasks that read the table. Large ones keep a shuffle's graph small."""
        max_rows = max(self.max_task_rows // 2, 1)
        return TaskSize(min(1024, max_rows), max_rows // 16, max_rows, max_bytes=2**26)

    def memory_budget(
        self, dataset: Dataset, driver_bytes: float = 0, has_layers: bool = True
    ) -> Budget:
        """Return the budget of any layers' tasks, and of a driver that needs `driver_bytes`."""
        needs = MemoryNeeds(driver=driver_bytes, per_row=_BYTES_PER_ENCODED_VALUE * dataset.width)
        if not has_layers:
            return plan_budget(dataset, self.span_size, needs)
        task_rows = min(self.max_task_rows, self.n_rows)
        needs = replace(
            needs,
            buffers=_FIXED_TASK_BYTES + task_rows * self.working_bytes_per_row,
            driver=driver_bytes + min(self.free_bytes, _MODEL_BYTES_PER_ROW * self.n_rows),
            shared=self.layer_bytes,
        )
        return plan_budget(dataset, self.span_size, needs)
