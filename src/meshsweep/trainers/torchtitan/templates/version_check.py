import importlib.metadata
import importlib.util
import pathlib

PLANNED, TELLTALES = ...

spec = importlib.util.find_spec("torchtitan")
if spec and spec.origin:
    package = pathlib.Path(spec.origin).parent
    stated = package.parent / "assets" / "version.txt"
    numbers = [stated.read_text().strip()] if stated.is_file() else []
    installed = importlib.metadata.distributions(name="torchtitan", path=[str(package.parent)])
    numbers += [distribution.version for distribution in installed]
    fitting = [version for version, file in TELLTALES.items() if (package / file).is_file()]
    found = ".".join(numbers[0].split(".")[:2]) if numbers else "".join(fitting)
    if found not in fitting:
        name = f"a torchtitan that calls itself {numbers[0]}" if numbers else "a torchtitan of unknown version"
        print(f"{package} is {name}; only the releases {' and '.join(TELLTALES)} are supported")
    elif found != PLANNED:
        print(f"{package} is torchtitan {found}, but the runs are planned for {PLANNED}; set trainer_options.version")
