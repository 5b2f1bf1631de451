"""How one training step is spread over devices."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from meshsweep.spec.model import Shape

TpMode = Literal["reduce_scatter", "all_reduce"]
CpMode = Literal["ulysses", "ring", "hybrid"]
PpSchedule = Literal["1f1b", "gpipe", "interleaved", "zero_bubble"]
Recompute = Literal["none", "selective", "full"]
Attention = Literal["flash", "plain"]

ALWAYS_NAMED = {
    "dp": "dp",
    "tp": "tp",
    "pp": "pp",
    "micro_batch_size": "mbz",
    "batch_accumulation_per_replica": "bapr",
}
_NAMED_OFF_DEFAULT = {
    "cp": "cp",
    "zero_stage": "zero",
    "zero_group_size": "zerogroup",
    "tp_mode": "tpmode",
    "cp_mode": "cpmode",
    "ulysses_degree": "ulysses",
    "packed_qkv": "packed",
    "pp_schedule": "schedule",
    "virtual_stages": "vstages",
    "recompute": "recompute",
    "attention": "attention",
    "fused_loss": "fusedloss",
    "compile": "compile",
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
    zero_group_size: int = 0  # ranks that share one copy; 0 is all of dp x cp
    tp_mode: TpMode = "reduce_scatter"
    cp_mode: CpMode = "ulysses"
    ulysses_degree: int = 0  # of a hybrid; 0 is the largest that the heads allow
    packed_qkv: bool = True
    pp_schedule: PpSchedule = "1f1b"
    virtual_stages: int = 1
    recompute: Recompute = "none"
    attention: Attention = "flash"
    fused_loss: bool = False
    compile: bool = False

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def replicas(self) -> int:
        """Ranks that compute gradients for the same weights."""
        return self.dp * self.cp

    @property
    def zero_shards(self) -> int:
        return (self.zero_group_size or self.replicas) if self.zero_stage else 1

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.micro_batch_size * self.batch_accumulation_per_replica

    @property
    def sequence_parallel(self) -> bool:
        return self.tp > 1 and self.tp_mode == "reduce_scatter"

    def ulysses_ranks(self, shape: Shape) -> int:
        """The context-parallel ranks that trade heads for positions. Such groups form the ring."""
        if self.cp_mode != "hybrid":
            return self.cp if self.cp_mode == "ulysses" else 1
        most = math.gcd(self.cp, max(1, shape.num_key_value_heads // self.tp))
        return self.ulysses_degree or max(d for d in range(1, most + 1) if most % d == 0 and (d < self.cp or d == 1))

    @property
    def label(self) -> str:
        parts = [f"{short}-{getattr(self, axis)}" for axis, short in ALWAYS_NAMED.items()]
        for axis, short in _NAMED_OFF_DEFAULT.items():
            if (value := getattr(self, axis)) != getattr(Layout, axis):
                parts.append(f"{short}-{value}")
        return "_".join(parts)

    def collapsed(self) -> "Layout":
        """The same layout, with every setting that cannot matter at its default."""
        is_unsharded = self.zero_shards == 1
        idle = {
            "zero_stage": is_unsharded,
            "zero_group_size": is_unsharded or self.zero_group_size == self.replicas,
            "tp_mode": self.tp == 1,
            "cp_mode": self.cp == 1,
            "ulysses_degree": self.cp == 1 or self.cp_mode != "hybrid",
            "packed_qkv": self.cp == 1 or self.cp_mode == "ring",
            "pp_schedule": self.pp == 1,
            "virtual_stages": self.pp == 1 or self.pp_schedule in ("1f1b", "gpipe"),
        }
        changes: dict[str, Any] = {
            axis: default
            for axis, is_idle in idle.items()
            if is_idle and getattr(self, axis) != (default := getattr(Layout, axis))
        }
        return replace(self, **changes) if changes else self
