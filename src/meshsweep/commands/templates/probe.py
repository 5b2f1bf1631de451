import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys


def has_module(name, paths):
    top, *parts = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, paths) or importlib.util.find_spec(top)
    for part in parts:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return bool(spec)


found = {
    "python": list(sys.version_info[:3]),
    "sees_results": os.path.isdir(sys.argv[1]),
    "missing": {},
    "problems": {},
}
for experiment, (files, modules, paths, check) in json.loads(sys.argv[2]).items():
    if check:
        source = "import sys; sys.path[:0] = " + repr(paths) + os.linesep + check
        done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
        found["problems"][experiment] = done.stdout.strip() or (done.stderr.strip()[-200:] if done.returncode else "")
    found["missing"][experiment] = [file for file in files if not os.path.exists(file)]
    found["missing"][experiment] += ["the module " + name for name in modules if not has_module(name, paths)]
try:
    import torch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    found.update(torch=torch.__version__, gpus=names, nccl=torch.distributed.is_nccl_available())
except Exception as error:
    found["error"] = repr(error)
print("meshsweep-probe " + json.dumps(found))
