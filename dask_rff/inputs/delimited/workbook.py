"""Convert a sheet of an Excel or OpenDocument workbook to CSV text, with `python_calamine`.

The CSV reader then treats the sheet's titles, totals and cells exactly as it treats a file's.

`opening.py` calls this.
"""

import csv
import io
from dataclasses import dataclass
from types import ModuleType
from typing import IO, TYPE_CHECKING

from dask_rff.inputs.delimited.content import TextSource
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import EXACT_INTEGER_LIMIT
from dask_rff.utils.imports import import_extra

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_workbook(location: Location) -> bool:
    return location.file_name.lower().endswith(_WORKBOOK_SUFFIXES)


@dataclass(frozen=True)
class SheetText(TextSource):
    """The values of one sheet. Unpacking holds the whole workbook in memory."""

    file: Snapshot
    # None stands for the only sheet that is visible and has values.
    sheet_name: str | None

    def unpack(self, target: IO[bytes]) -> None:
        calamine = import_extra("python_calamine", "excel", f"The workbook {self.file}")
        try:
            with self.file.open(streaming=True) as stream:
                workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
            if self.sheet_name is None:
                sheet = self._only_sheet(workbook, calamine)
            else:
                sheet = self._named_sheet(workbook, self.sheet_name)
            rows = sheet.iter_rows()
        except calamine.CalamineError as error:
            raise ValueError(f"{self.file} cannot be read as a workbook: {error}.") from None
        text_stream = io.TextIOWrapper(target, "utf-8", newline="")
        csv.writer(text_stream).writerows(map(_cell_text, row) for row in rows)
        # This flushes the wrapper, and keeps it from closing the target.
        text_stream.detach()

    def _named_sheet(self, workbook: "CalamineWorkbook", name: str) -> "CalamineSheet":
        """Return the sheet of this name, or raise an error that lists the sheets."""
        if name not in workbook.sheet_names:
            raise ValueError(
                f"{self.file} has no sheet {name!r}. It has {workbook.sheet_names[:50]}."
            )
        return workbook.get_sheet_by_name(name, load_merged_cells=False)

    def _only_sheet(self, workbook: "CalamineWorkbook", calamine: ModuleType) -> "CalamineSheet":
        """Return the only visible worksheet with values, or raise if there is not exactly one."""
        sheets = []
        for metadata in workbook.sheets_metadata:
            is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
            if is_visible and metadata.typ == calamine.SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                if sheet.height:
                    sheets.append(sheet)
        if not sheets:
            raise ValueError(f"{self.file} is empty: no visible sheet has a value.")
        if len(sheets) > 1:
            names = [sheet.name for sheet in sheets]
            raise ValueError(
                f"The workbook {self.file} has the sheets {names[:50]}. Name one, as with "
                f"sheet={names[0]!r}."
            )
        return sheets[0]


def _cell_text(value: object) -> str:
    """Write a cell as text. A workbook holds all numbers as floats, so 3.0 is written as 3."""
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_INTEGER_LIMIT:
        return str(int(value))
    return str(value)
