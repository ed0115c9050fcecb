import argparse
import importlib
import os

SECTIONS = [
    "boosting",
    "long_tables",
    "tuning",
    "budgets",
    "jobs",
    "serving",
    "forecasts",
    "speed",
    "shapes",
    "memory",
    "predict",
    "passes",
    "large",
    "solvers",
    "real_counts",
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
    "figures",
]


def main():
    about = "Run the benchmarks on an otherwise idle machine."
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    chosen = parser.parse_args().sections or SECTIONS
    # These hold OpenBLAS to slower kernels, which would flatter us. It reads them as it loads, so
    # NumPy is imported only afterwards.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    from benchmarks.tools import hardware, warm_up

    print(hardware())
    warm_up()
    for section in chosen:
        module = importlib.import_module(f"benchmarks.{section}")
        print(f"\n## {section}: {module.__doc__}\n", flush=True)
        module.main()


if __name__ == "__main__":
    main()
