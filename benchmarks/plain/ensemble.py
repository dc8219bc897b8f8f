"""ensemble.py OUTPUT TABLE...: average the tables' probabilities with pandas."""

import sys

import pandas as pd

members = [pd.read_parquet(path).set_index("file") for path in sys.argv[2:]]
probability_columns = [name for name in members[0] if name.startswith("p_")]
clips = members[0].copy()
clips[probability_columns] = sum(member.loc[clips.index, probability_columns] for member in members) / len(members)
clips["label"] = clips[probability_columns].idxmax(axis=1).str[2:]
clips["confidence"] = clips[probability_columns].max(axis=1)
clips.to_parquet(sys.argv[1])
