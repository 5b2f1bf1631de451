"""What to say of a run table's columns that meshsweep does not read."""

import difflib
import re
import typing
import warnings

from meshsweep.errors import InputError, InputWarning
from meshsweep.logs.undescribed import undescribed
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import COLUMNS, SHAPE
from meshsweep.table.spreadsheet import Sheet

_OTHER_NAMES = {
    **{
        axis: rf"(?:{axis}|{word}_?(?:model_?)?parallel(?:ism)?)(?:_?(?:size|degree))?"
        for axis, word in {"dp": "data", "tp": "tensor", "pp": "pipe(?:line)?", "cp": "context", "ep": "expert"}.items()
    },
    "micro_batch_size": r"mb[sz]|micro_?batch",
    "batch_accumulation_per_replica": r"grad(?:ient)?_acc\w*|num_micro_?batches",
    "zero_stage": r"zero(?:_level)?",
    "virtual_stages": r"vpp?(?:_size)?|virtual_pipeline\w*",
    "recompute": r"recompute_granularity|(?:activation|gradient)_checkpoint\w*",
    "num_key_value_heads": r"(?:num|n)_kv_heads|kv_heads|num_query_groups",
    "num_experts": r"num_local_experts|n_routed_experts|(?:n_|moe_num_)?experts",
    "num_experts_per_tok": r"(?:moe_)?(?:router_)?top_?k",
    "expert_tp": r"etp|expert_tensor_parallel\w*",
    "dtype": r"precision|torch_dtype",
}
# Settings that change a run's speed or memory, in columns that are not ours.
_UNDESCRIBED = {
    "offloading": r"offload|nvme",
    "LoRA or other adapters": r"(?:^|_)(?:q?lora|dora|peft|adapters?)(?:_|$)",
    "quantized weights": r"quantiz|(?:^|_)quant(?:_|$)|load_in_\d",
    "frozen weights": r"freeze|frozen",
    "another optimizer": r"^own_optimizer$",
}
_IN_ITS_PLACE = dict(zip(_UNDESCRIBED, ("offload", "lora_rank", "frozen_bits", "lora_rank", "optimizer"), strict=True))
# People have columns of these names with words of their own. The patterns are those that mean our default.
_COMMON_NAMES = {
    "optimizer": r"(fused_?|distributed_?)?adamw?(_torch)?(_fused)?",
    "offload": r"0|null|false|no|off|n/a|-",
    "attention_kernel": r"default|auto",
    "lora_targets": r"all.linear|n/a|-",
}
_OFF = ("", "0", "0.0", "none", "null", "false", "no", "off", "n/a", "-")
_OUR_RESULTS = ("dry_run_", "predicted_", "checkpoint_interval_min")
# A name with one of these words is a setting of the run. Other columns are taken for notes.
_SETTING = re.compile(
    r"^(?:use|enable|disable|no|num|n)_|parallel|fsdp|zero|shard|stage|checkpoint|recomput|optim|attn|attention|flash"
    r"|fus(?:ed|ion)|liger|kernel|pack|overlap|prefetch|bucket|batch|accum|precision|dtype|(?:bf|fp)\d|graph|layer|head"
    r"|expert|moe|rout|mtp|seq|length|window|vocab|hidden|dim$|compile|backend|strategy"
)


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _column_meant_by(name: str) -> str:
    """The column of a run's settings that this is another name for, or a slip of."""
    words = _words(name)
    known = next((column for column, pattern in _OTHER_NAMES.items() if re.fullmatch(pattern, words)), "")
    return known or next(iter(difflib.get_close_matches(words, [*SHAPE, *AXES], n=1, cutoff=0.85)), "")


def _setting_in(name: str) -> str:
    is_harmless = re.search(r"(?:^|_)(?:q|kv)_lora|lora_(?:alpha|dropout)$", _words(name))
    return next(
        (what for what, pattern in _UNDESCRIBED.items() if re.search(pattern, _words(name)) and not is_harmless), ""
    )


def _is_on(row: Row, name: str) -> bool:
    return str(row.get(name, "")).lower() not in _OFF


def set_own_words_aside(sheet: Sheet) -> None:
    """Moves unknown values of the `_COMMON_NAMES` columns to columns that are not read, such as `own_optimizer`."""
    for name in (name for name in _COMMON_NAMES if name in sheet.columns):
        ours = typing.get_args(AXES[name].annotation)
        others = {value for value in sheet.values[name] if value and str(value).lower() not in ours}
        for row in (row for row in sheet.rows if others and row.get(name) in others):
            if not re.fullmatch(_COMMON_NAMES[name], (value := row.pop(name)).lower()):
                row[f"own_{name}"] = value
                sheet.columns += [f"own_{name}"] * (f"own_{name}" not in sheet.columns)
        sheet.values[name] -= others


def warn_of_other_columns(sheet: Sheet) -> None:
    others = []
    for name in (name for name in sheet.columns if name not in COLUMNS):
        if setting := _setting_in(name):
            if count := sum(_is_on(row, name) for row in sheet.rows):
                words = f"{count} rows are predicted as if without {setting}; ours for that is {_IN_ITS_PLACE[setting]}"
                _warn(sheet, f"the column {name} is not read: {words}")
        elif not (meant := _column_meant_by(name)):
            others += [name] if _SETTING.search(_words(name)) and not name.startswith(_OUR_RESULTS) else []
        elif meant not in sheet.columns:
            if meant == "num_experts" and any(str(row.get(name) or 0) not in ("0", "1") for row in sheet.rows):
                raise InputError(
                    f"{sheet.path}: the column {name} is not read, and its models would be dense; rename it {meant}"
                )
            _warn(sheet, f"the column {name} is not read, so {meant} takes its default; rename it if you mean {meant}")
    if others:
        _warn(sheet, f"these columns are not read, and change no prediction: {', '.join(others)}")


def _warn(sheet: Sheet, message: str) -> None:
    warnings.warn(f"{sheet.path}: {message}", InputWarning, stacklevel=3)


def doubts_of_other_columns(sheet: Sheet) -> list[str]:
    """A doubt for each row, empty unless a column that we do not read turns on a setting in `_UNDESCRIBED`."""
    settings = {name: setting for name in sheet.columns if name not in COLUMNS and (setting := _setting_in(name))}
    return [undescribed({what: True for name, what in settings.items() if _is_on(row, name)}) for row in sheet.rows]
