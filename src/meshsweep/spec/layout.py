"""How one training step is spread over devices."""

from dataclasses import dataclass, replace
from typing import Any, Literal

TpMode = Literal["reduce_scatter", "all_reduce"]
CpMode = Literal["ulysses", "ring", "hybrid"]
PpSchedule = Literal["1f1b", "gpipe", "interleaved", "zero_bubble"]
Recompute = Literal["none", "selective", "full"]
Attention = Literal["flash", "plain"]

_ALWAYS_NAMED = {
    "dp": "dp",
    "tp": "tp",
    "pp": "pp",
    "micro_batch_size": "mbz",
    "batch_accumulation_per_replica": "bapr",
}
_NAMED_OFF_DEFAULT = {
    "cp": "cp",
    "zero_stage": "zero",
    "tp_mode": "tpmode",
    "cp_mode": "cpmode",
    "pp_schedule": "schedule",
    "virtual_stages": "vstages",
    "recompute": "recompute",
    "attention": "attention",
    "fused_loss": "fusedloss",
}


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    micro_batch_size: int = 1
    batch_accumulation_per_replica: int = 1
    zero_stage: int = 0
    tp_mode: TpMode = "reduce_scatter"
    cp_mode: CpMode = "ulysses"
    pp_schedule: PpSchedule = "1f1b"
    virtual_stages: int = 1
    recompute: Recompute = "none"
    attention: Attention = "flash"
    fused_loss: bool = False

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.micro_batch_size * self.batch_accumulation_per_replica

    @property
    def sequence_parallel(self) -> bool:
        return self.tp > 1 and self.tp_mode == "reduce_scatter"

    @property
    def label(self) -> str:
        parts = [f"{short}-{getattr(self, axis)}" for axis, short in _ALWAYS_NAMED.items()]
        for axis, short in _NAMED_OFF_DEFAULT.items():
            if (value := getattr(self, axis)) != getattr(Layout, axis):
                parts.append(f"{short}-{value}")
        return "_".join(parts)

    def collapsed(self) -> "Layout":
        """The same layout, with every setting that cannot matter at its default."""
        idle = {
            "zero_stage": self.dp * self.cp == 1,
            "tp_mode": self.tp == 1,
            "cp_mode": self.cp == 1,
            "pp_schedule": self.pp == 1,
            "virtual_stages": self.pp == 1 or self.pp_schedule in ("1f1b", "gpipe"),
        }
        changes: dict[str, Any] = {
            axis: default
            for axis, is_idle in idle.items()
            if is_idle and getattr(self, axis) != (default := getattr(Layout, axis))
        }
        return replace(self, **changes) if changes else self
