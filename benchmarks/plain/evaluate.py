"""evaluate.py CLIPS LABELS: compute the standard classification metrics with pandas and scikit-learn."""

import sys

import pandas as pd
from sklearn import metrics

clips = pd.read_parquet(sys.argv[1]) if sys.argv[1].endswith(".parquet") else pd.read_csv(sys.argv[1], sep="\t")
rows = clips.merge(pd.read_csv(sys.argv[2]), on="file", suffixes=("", "_true"), validate="one_to_one")
probability_columns = [name for name in rows if name.startswith("p_")]
print(metrics.accuracy_score(rows.label_true, rows.label), metrics.balanced_accuracy_score(rows.label_true, rows.label))
print((rows.label_true == rows.label).groupby(rows.fold).mean())
print(metrics.log_loss(rows.label_true, rows[probability_columns]))
print(metrics.classification_report(rows.label_true, rows.label), metrics.confusion_matrix(rows.label_true, rows.label))
