#!/usr/bin/env bash
# Reproduces Han and Lee (2016): Tables II to IV on TUT Acoustic Scenes 2016, or Figure 5 on DCASE 2013.
# usage: han2016.sh DATA; common.sh lists the environment variables.
source "$(dirname "$0")/common.sh"

choose_recipes han2016
choose_labels
if has_official_folds; then paper=han2016; else paper=dcase2013; fi

extract_features static papers
extract_features gmm gmm2016
asctool augment "$WORK/features/static" --mwfd 3,11,19 --layout stack -o "$WORK/features/stack"
asctool augment "$WORK/features/static" --mwfd 3,11,19 --layout spread -o "$WORK/features/spread"

cross_validate gmm gmm --recipe gmm2016
cross_validate dnn static --recipe "dnn$recipe_suffix" "${train_options[@]}"
for layout in spread static stack; do
  cross_validate $layout $layout --recipe "han2016$recipe_suffix" "${train_options[@]}"
done

evaluate_system gmm gmm product
evaluate_system dnn dnn mean
evaluate_system static static mean
evaluate_system stack stack mean
evaluate_system spread-s1 spread mean
evaluate_system spread-s2 spread folded

compare_systems spread-s1-single static-single
compare_systems spread-s1-single stack-single
compare_systems spread-s2-single spread-s1-single
compare_systems spread-s2-single gmm-single
compare_systems static static-single
compare_systems spread-s2 spread-s2-single
python3 "$SCRIPT_DIRECTORY/tables.py" $paper "$WORK/scores"

SECONDS=0
if asctool plot "$WORK/models/spread" --tsne "$WORK/features/spread" "${label_options[@]}" -o "$WORK/tsne.png"; then
  echo "Wrote Figure 4 to $WORK/tsne.png in $SECONDS s." >&2
fi
