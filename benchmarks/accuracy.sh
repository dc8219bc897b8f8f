#!/usr/bin/env bash
# Cross-validates a recipe once per seed, and prints its accuracy, calibration error and training time.
# usage: accuracy.sh DATA RECIPE [TRAIN_OPTION...]; SEEDS (default 3) and WORK are as in recipes/common.sh
source "$(dirname "$0")/../recipes/common.sh"
create_work_directory work/accuracy
dataset_name=$(basename "$DATA")
run_name=$dataset_name-$(basename "$2" .toml)

if [[ -d $DATA/check ]]; then # `places` has no folds: train on train/, and test on check/
  DATA=$DATA/check extract_features "$dataset_name-check" papers
  predict_arguments=("$WORK/features/$dataset_name-check")
  test_label_options=(--labels "$DATA/check")
  DATA=$DATA/train
  label_options=(--labels "$DATA")
  fold_options=()
else
  [[ -f $DATA/labels.csv ]] || choose_labels
  predict_arguments=("$WORK/features/$dataset_name" --held-out)
  test_label_options=("${label_options[@]}")
fi

extract_features "$dataset_name" papers
for ((seed = 0; seed < ${SEEDS:-3}; seed++)); do
  time asctool train "$WORK/features/$dataset_name" "${label_options[@]}" "${fold_options[@]}" --recipe "${@:2}" \
    --seed $seed -o "$WORK/$run_name-$seed"
  asctool predict "${predict_arguments[@]}" -m "$WORK/$run_name-$seed" |
    asctool evaluate - "${test_label_options[@]}" --json >"$WORK/scores/$run_name-$seed.json"
done
python3 - "$WORK/scores/$run_name"-[0-9]*.json <<'PYTHON'
import json, pathlib, statistics, sys

seed_scores = [json.loads(pathlib.Path(path).read_text()) for path in sys.argv[1:]]
for key in "fold_mean_accuracy" if seed_scores[0]["folds"] else "accuracy", "calibration_error":
    values = [scores[key] for scores in seed_scores]
    print(f"{key}: {statistics.fmean(values):.4f}", [round(value, 4) for value in values])
PYTHON
