"""A sheet of a workbook as CSV text, so that its titles, totals and cells are read as a file's."""

import csv
import io
from dataclasses import dataclass
from typing import IO, Any

from dask_rff.inputs.delimited.content import Unpacked
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location
from dask_rff.utils.extras import import_extra

# A float of this size or more may stand for several whole numbers.
_LARGEST_EXACT_INTEGER = 2**53


def is_workbook(location: Location) -> bool:
    return location.file_name.lower().endswith((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"))


@dataclass(frozen=True)
class Sheet(Unpacked):
    """The values of the sheet of this name, or else of the only one that is visible and in use."""

    file: Snapshot
    name: str | None

    def unpack(self, target: IO[bytes]) -> None:
        calamine = import_extra("python_calamine", "excel", f"The workbook {self.file}")
        try:
            with self.file.open(streaming=True) as stream:
                workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
            rows = self._chosen(workbook, calamine).iter_rows()
        except calamine.CalamineError as error:
            raise ValueError(f"{self.file} cannot be read as a workbook: {error}.") from None
        text = io.TextIOWrapper(target, "utf-8", newline="")
        csv.writer(text).writerows(map(_cell_text, row) for row in rows)
        text.detach()

    def _chosen(self, workbook: Any, calamine: Any) -> Any:
        if self.name is not None:
            if self.name not in workbook.sheet_names:
                raise ValueError(
                    f"{self.file} has no sheet {self.name!r}. It has {workbook.sheet_names[:50]}."
                )
            return workbook.get_sheet_by_name(self.name, load_merged_cells=False)
        visible = (
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            for sheet in workbook.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
            and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        )
        in_use = [sheet for sheet in visible if sheet.height]
        if not in_use:
            raise ValueError(f"{self.file} is empty: no visible sheet has a value.")
        if len(in_use) > 1:
            names = [sheet.name for sheet in in_use]
            raise ValueError(
                f"The workbook {self.file} has the sheets {names[:50]}. Name one, as with "
                f"sheet={names[0]!r}."
            )
        return in_use[0]


def _cell_text(value: object) -> str:
    """A workbook has one type of number, so whole ones lose their decimal point."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT_INTEGER:
        return str(int(value))
    return str(value)
