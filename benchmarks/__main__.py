import argparse
import importlib

from benchmarks.tools import hardware, warm_up

SECTIONS = [
    "boosting",
    "tuning",
    "jobs",
    "speed",
    "shapes",
    "memory",
    "predict",
    "passes",
    "large",
    "solvers",
    "counts",
    "search",
    "scaling",
    "precision",
    "accuracy",
    "nufft",
    "gpu",
    "diffusion",
    "stores",
    "tables",
    "cluster",
    "hosts",
]

parser = argparse.ArgumentParser(description="Run the benchmarks on an otherwise idle machine.")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
chosen = parser.parse_args().sections or SECTIONS
print(hardware())
warm_up()
for section in chosen:
    module = importlib.import_module(f"benchmarks.{section}")
    print(f"\n## {section}: {module.__doc__}\n", flush=True)
    module.main()
