"""A plug-in trainer, written as the manual of 0.2.0 says. It must work as it is in every later release."""

import re

from meshsweep.spec.job import Program
from meshsweep.spec.rules import only
from meshsweep.spec.settings.validation import Section
from meshsweep.trainers.base import RUN_FOLDER, Trainer


class ToyOptions(Section):
    step_ms: int = 100


class Toy(Trainer):
    options = ToyOptions
    config_files = ("toy.sh",)

    def rules(self, experiment):
        return [only("toy", "pp", 1)]

    def program(self, training, placement):
        step_ms = ToyOptions(**training.options).step_ms + training.run.layout.micro_batch_size
        script = "".join(f"echo toy {step} {step_ms}\n" for step in range(1, training.steps + 1))
        return Program(f"bash {RUN_FOLDER}/toy.sh", "node", "toy ", {"toy.sh": script})

    def read_steps(self, log, training):
        found = re.findall(r"toy (\d+) (\d+)", log.read_text())
        return [{"step": int(step), "step_time_s": int(step_ms) / 1000} for step, step_ms in found]
