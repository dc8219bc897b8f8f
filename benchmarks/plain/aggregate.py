"""aggregate.py WINDOWS OUTPUT: compute the columns of `asctool aggregate` with pandas."""

import sys

import numpy as np
import pandas as pd

windows = pd.read_parquet(sys.argv[1]) if sys.argv[1].endswith(".parquet") else pd.read_csv(sys.argv[1], sep="\t")
probability_columns = [name for name in windows if name.startswith("p_")]
windows["power"] = 10 ** (windows["level_db"] / 10)
clips = windows.groupby("file").agg({"start_s": "min", "end_s": "max", "seen": "any", "power": "mean"})
clips[probability_columns] = windows.groupby(["file", "model"])[probability_columns].mean().groupby("file").mean()
clips["label"] = clips[probability_columns].idxmax(axis=1).str[2:]
clips["confidence"] = clips[probability_columns].max(axis=1)
clips["level_db"] = 10 * np.log10(clips.pop("power"))
clips.to_parquet(sys.argv[2])
