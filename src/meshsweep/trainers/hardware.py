"""What the libraries below the trainers need of the GPUs and of their network."""

import re
from collections.abc import Callable, Iterable, Mapping

from meshsweep.spec.layout import MERGING_DISPATCHERS
from meshsweep.spec.models.blocks import parts_of
from meshsweep.spec.models.parts import DeltaNet, Mamba2, Part
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System


def _named(*names: str) -> re.Pattern[str]:
    """Finds them as words of a GPU's name, in any case and also between underscores."""
    return re.compile(rf"(?<![^\W_])(?:{'|'.join(names)})(?![^\W_])", re.IGNORECASE)


_AMD = _named(r"MI\d{2,3}\w?", "Instinct", "Radeon")
_AMD_BEFORE_MXFP8 = _named(r"MI3[02]\d\w?")
_AMPERE = _named("A[18]00")
_HOPPER = _named("G?H[128]00", "H20")
_BEFORE_BLACKWELL = _named("G?H[128]00", "H20", "L40?S?", "RTX")
_BLACKWELL = _named("G?B[1-3]00", "GB10", "Blackwell")
# Multicast takes an NVSwitch of Hopper's generation or later. Four-way GH200 nodes have no switch.
_WITHOUT_MULTICAST = _named("[AV]100", "A800", "A[346]0+", "L40?S?", "GH200", "PCIe", "RTX")
_DEEPEP_GROUPS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
# DeepEP takes this many ranks in a row for one host, and maps their memory.
_DEEPEP_HOST = 8
_HYBRIDEP_MOST_TOKENS = 21_844


def is_amd(gpu_model: str) -> bool:
    return bool(_AMD.search(gpu_model))


def is_blackwell(gpu_model: str) -> bool:
    return bool(_BLACKWELL.search(gpu_model))


def lacks_multicast(gpu_model: str) -> bool:
    return is_amd(gpu_model) or bool(_WITHOUT_MULTICAST.search(gpu_model))


def scan_modules(shapes: Iterable[Shape]) -> list[str]:
    """The packages with the GPU kernels of these models' scans."""
    kernels: dict[type[Part], tuple[str, ...]] = {Mamba2: ("mamba_ssm", "causal_conv1d"), DeltaNet: ("fla",)}
    kinds = {type(part) for shape in shapes for part in parts_of(shape)}
    return sorted({name for kind in kinds for name in kernels.get(kind, ())})


def fp8_rules(system: System) -> list[Rule]:
    """A system that states no peak at all may have FP8."""
    is_older = system.generation in ("ampere", "hopper", "grace-hopper") or _BEFORE_BLACKWELL.search(system.gpu_model)
    rules = []
    if system.peak_tflops and "fp8" not in system.peak_tflops:
        reason = "this GPU has no FP8; if it has, give system.peak_tflops.fp8"
        rules.append(Rule(reason, lambda run: run.layout.fp8 == "none"))
    if is_older or _AMD_BEFORE_MXFP8.search(system.gpu_model):
        rules.append(Rule("this GPU has no MXFP8", lambda run: run.layout.fp8 != "mxfp8"))
    return rules


def kernel_rules(system: System) -> list[Rule]:
    is_hopper = "hopper" in (system.generation or "") or bool(_HOPPER.search(system.gpu_model))
    reasons = {"fa3": not is_hopper and "a Hopper GPU", "cudnn": is_amd(system.gpu_model) and "one of NVIDIA's GPUs"}
    return [_without_kernel(kernel, needed) for kernel, needed in reasons.items() if needed and system.gpu_model]


def _without_kernel(kernel: str, needed: str) -> Rule:
    return Rule(f"attention_kernel {kernel} needs {needed}", lambda run: run.layout.attention_kernel != kernel)


def _group(run: Run) -> int:
    """The ranks among which a dispatcher exchanges tokens."""
    return run.layout.ep * run.layout.expert_tp


def _under(dispatcher: str, reason: str, holds: Callable[[Run], object]) -> Rule:
    return Rule(reason, lambda run: run.layout.dispatcher != dispatcher or bool(holds(run)))


def dispatcher_rules(system: System) -> list[Rule]:
    """The limits of DeepEP, HybridEP and NCCL EP."""
    node, is_nvidia = system.gpus_per_node or _DEEPEP_HOST, not is_amd(system.gpu_model)
    if system.fast_topology == "pcie":
        return [_under(name, f"{name} needs NVLink", lambda run: False) for name in MERGING_DISPATCHERS]
    is_ampere = system.generation == "ampere" or bool(_AMPERE.search(system.gpu_model))

    def near(run: Run) -> int:
        """The ranks of a group that share an NVLink domain, or 0 if a domain's border would cut a group unevenly."""
        domain, group = system.domain_for(run.layout.gpus) or _DEEPEP_HOST, _group(run)
        is_aligned = run.layout.gpus <= domain or domain % group == 0 or group % domain == 0
        return min(group, domain) * is_aligned

    def tokens(run: Run) -> int:
        return run.layout.micro_batch_size * run.seq_len // (run.layout.cp * run.layout.tp)

    deepep = {
        "deepep runs only on NVIDIA's GPUs": lambda run: is_nvidia,
        "deepep does not run where NVLink spans nodes": lambda run: not system.has_racks,
        "deepep needs ep x expert_tp to be 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144 or 160": lambda run: (
            _group(run) in _DEEPEP_GROUPS
        ),
        "deepep spans nodes only with 8 GPUs a node, of Hopper's generation or later": lambda run: (
            near(run) == _group(run) <= _DEEPEP_HOST or (node == _DEEPEP_HOST and not is_ampere)
        ),
    }
    hybridep = {
        "hybridep runs only on NVIDIA's GPUs": lambda run: is_nvidia,
        "hybridep needs the same number of its ranks in each NVLink domain": near,
        "hybridep needs a multiple of 4 experts in an NVLink domain": lambda run: (
            run.shape.num_experts // run.layout.ep * near(run) % 4 == 0
        ),
        "hybridep spans NVLink domains only with up to 21,844 tokens a rank, from Hopper on": lambda run: (
            near(run) == _group(run) or (tokens(run) <= _HYBRIDEP_MOST_TOKENS and not is_ampere)
        ),
    }
    ncclep = {
        "ncclep runs only on NVIDIA's GPUs, from Hopper on": lambda run: is_nvidia and not is_ampere,
        "ncclep is used only where its ranks share one NVLink domain": lambda run: near(run) == _group(run),
    }
    tables: dict[str, Mapping[str, Callable[[Run], object]]] = {
        "deepep": deepep,
        "hybridep": hybridep,
        "ncclep": ncclep,
    }
    return [_under(name, reason, holds) for name, table in tables.items() for reason, holds in table.items()]
