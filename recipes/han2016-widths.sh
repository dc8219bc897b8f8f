#!/usr/bin/env bash
# Compares static input with MWFD spread at the paper's delta widths (3, 11, 19) and at narrow ones (3, 5, 9).
# With 60 bands, the narrow deltas span about as much of the spectrum as the paper's do with 128.
# usage: han2016-widths.sh DATA; common.sh lists the environment variables. It shares its models with han2016.sh.
source "$(dirname "$0")/common.sh"

choose_recipes han2016
choose_labels

extract_features static papers
asctool augment "$WORK/features/static" --mwfd 3,11,19 --layout spread -o "$WORK/features/spread"
asctool augment "$WORK/features/static" --mwfd 3,5,9 --layout spread -o "$WORK/features/narrow"
for system in spread narrow static; do
  cross_validate $system $system --recipe "han2016$recipe_suffix" "${train_options[@]}"
done

evaluate_system static static mean
for system in spread narrow; do
  evaluate_system $system-s1 $system mean
  evaluate_system $system-s2 $system folded
  compare_systems $system-s1-single static-single
  compare_systems $system-s2-single static-single
done
compare_systems narrow-s1-single spread-s1-single
python3 "$SCRIPT_DIRECTORY/tables.py" han2016-widths "$WORK/scores"
