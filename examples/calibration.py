"""Check on held-out rows whether predicted probabilities come true, for a table of two classes.

Pass any Parquet or CSV file and its target, such as the UCI's adult census table and "income".
The default is the Wisconsin breast cancer table (Wolberg, Street and Mangasarian).
"""

import argparse

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.calibration import CalibrationDisplay
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from dask_rff import (
    KernelClassifier,
    RandomFourierFeatures,
    SignedNMFClassifier,
    TableEncoder,
    open_table,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("figure", nargs="?", default="calibration.png")
parser.add_argument("--table")
parser.add_argument("--target", default="target")
args = parser.parse_args()

table = open_table(args.table).compute() if args.table else load_breast_cancer(as_frame=True).frame
train, test = train_test_split(table, test_size=0.3, random_state=0)
features = RandomFourierFeatures(1024, encoder=TableEncoder())
models = {
    "Log loss": KernelClassifier(features),
    "Least squares, clipped": SignedNMFClassifier(features),
}

figure, ax = plt.subplots(figsize=(5.5, 4.5), layout="constrained")
for name, model in models.items():
    predicted = model.fit(train, args.target).predict_proba(test)[:, 1]
    observed = test[args.target] == model.classes_[1]
    rows = pd.DataFrame({"predicted": predicted, "observed": observed})
    tenths = rows.groupby(pd.qcut(predicted, 10, duplicates="drop"), observed=True).mean()
    gap = (tenths["predicted"] - tenths["observed"]).abs().mean()
    print(f"{name}: log loss {log_loss(observed, predicted):.3f}, calibration error {gap:.3f}")
    CalibrationDisplay(tenths["observed"], tenths["predicted"], predicted).plot(ax=ax, name=name)
ax.set(xlabel="Predicted probability", ylabel="Observed share")
figure.savefig(args.figure, dpi=90)
