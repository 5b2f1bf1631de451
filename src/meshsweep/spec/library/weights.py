"""The weights of one of the library's modules, which a reader takes one by one until none may be left."""

import re
from dataclasses import dataclass, field
from typing import Any

# Single numbers and vectors that cost no time, such as a router's bias or an activation's slope.
_SCALES = re.compile(r"(.*\.)?(alpha_[pn]|e_score_correction_bias|expert_bias|router\.(per_expert_)?scale)")


def is_norm(module: Any) -> bool:
    return (
        "norm" in type(module).__name__.lower()
        and all(weight.ndim <= 2 for weight in module.parameters(False))
        and not any(module.children())
    )


def norms_in(module: Any) -> dict[str, int]:
    """The weights of each norm, by its name."""
    found = ((name, each) for name, each in module.named_modules() if is_norm(each))
    return {name: sum(weight.numel() for weight in each.parameters()) for name, each in found}


@dataclass
class ModuleWeights:
    title: str  # for messages
    module: Any
    config: Any  # of its layer
    hidden: int
    left: dict[str, Any]  # the parameters that are not taken yet, by their names within the module
    norms: dict[str, int]
    has_rotary: bool  # whether the model has rotary positions
    spare: int = field(init=False)  # the weights of its scales, and of the norms that no reader has taken
    total: int = field(init=False)

    def __post_init__(self) -> None:
        self.total = sum(weight.numel() for weight in self.left.values())
        self.left = {name: weight for name, weight in self.left.items() if name.rpartition(".")[0] not in self.norms}
        scales = sum(self.left.pop(name).numel() for name in list(self.left) if _SCALES.fullmatch(name))
        self.spare = scales + sum(self.norms.values())

    def has(self, pattern: str) -> bool:
        return any(re.fullmatch(rf"({pattern})(\.linear)?(\.weight)?", name) for name in self.left)

    def take(self, pattern: str) -> int:
        """How many weights the matrices or vectors of these names have. Their biases are taken too, and not counted."""
        names = [name for name in self.left if re.fullmatch(rf"({pattern})(\.linear)?(\.weight|[._]bias)?", name)]
        sizes = {name: self.left.pop(name).numel() for name in names}
        return sum(size for name, size in sizes.items() if not name.endswith("bias") or re.fullmatch(pattern, name))

    def width(self, pattern: str) -> int:
        """Takes matrices that have the hidden size on one side, and gives the sum of their other sides."""
        return self.take(pattern) // self.hidden

    def has_bias(self, pattern: str) -> bool:
        return any(re.fullmatch(rf"({pattern})[._]bias", name) for name in self.left)

    def shape(self, pattern: str) -> tuple[int, ...]:
        found = (each for name, each in self.left.items() if re.fullmatch(rf"({pattern})(\.weight)?", name))
        return tuple(next(found).shape) if self.has(pattern) else self.refuse(f"it has no {pattern.split('|')[0]}")

    def take_norm(self, pattern: str) -> int:
        count = sum(self.norms.pop(name) for name in list(self.norms) if re.fullmatch(pattern, name))
        self.spare -= count
        return count

    def size(self, *names: str, default: int | None = None) -> int:
        """An attribute of the module, or else of its config."""
        values = (getattr(owner, name, None) for owner in (self.module, self.config) for name in names)
        found = next((value for value in values if type(value) is int and value > 0), default)
        return self.refuse(f"its {names[0]} is not given") if found is None else found

    def refuse(self, why: str) -> Any:
        raise ValueError(f"{self.title} is not recognised: {why}")
