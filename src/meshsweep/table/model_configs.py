"""Rows that name a config in `model_config`, in place of spelling out their model."""

import functools
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.spec.models.families import columns_of
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Row
from meshsweep.spec.settings.model_source import find_model, name_of
from meshsweep.table.spreadsheet import Sheet

_SHAPE_COLUMNS = tuple(Shape.__dataclass_fields__)
# A row that we wrote has these, and needs its config no more.
_WHOLE = (*_SHAPE_COLUMNS[:5], "constants")


def fill_from_configs(sheet: Sheet) -> None:
    """A row's own cells win over its config. One whose config cannot be read gets a problem."""

    @functools.cache
    def columns(path: Path, *own: tuple[str, object]) -> Row | InputError:
        try:
            if not path.exists():
                raise InputError(f"{path}: no such file")
            model = find_model({"base": str(path), **dict(own)}, Path())
        except InputError as error:
            return error
        shape = {name: getattr(model.shape, name) for name in columns_of(model.shape.family)}
        found = shape | {"model": name_of(path), "constants": model.constants.text}
        return {name: value for name, value in found.items() if value or name == "tie_word_embeddings"}

    for index, row in enumerate(sheet.rows) if "model_config" in sheet.columns else ():
        if not row.get("model_config") or all(map(row.get, _WHOLE)) or index in sheet.problems:
            continue
        own = ((name, row[name]) for name in _SHAPE_COLUMNS if name in row)
        found = columns(sheet.path.absolute().parent / Path(row["model_config"]).expanduser(), *own)
        if isinstance(found, InputError):
            sheet.problems[index], found = f"model_config: {found}", {}
        row.update(found | row)
        sheet.columns += [name for name in dict.fromkeys((*_WHOLE, *found)) if name not in sheet.columns]
