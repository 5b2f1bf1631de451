"""Adds a preset for a model whose type has no entry of ours: add_preset.py NAME CONFIG.json.

Without arguments, it reads the presets again from their stored configs, as is due after a change to a part.
"""

import json
import sys
from pathlib import Path

from meshsweep.spec.library.reading import PRESETS_FILE, library_presets, read_with_library
from meshsweep.spec.settings.model_source import find_model

presets = dict(library_presets())
if sys.argv[1:]:
    name, path = sys.argv[1:]
    model = find_model(path, Path())
    presets[name] = {"model": {"library_config": model.constants.library_config}, "left_out": model.left_out}
for preset in presets.values():
    keys = read_with_library(json.loads(preset["model"]["library_config"]))[0]
    preset["model"] = {
        key: value for key, value in keys.items() if value not in (None, [], 0) or key == "norm_topk_prob"
    }
PRESETS_FILE.write_text(json.dumps(presets, indent=1) + "\n")
