#!/usr/bin/env bash
# Reproduces Table 1 of Han, Park and Lee (2017). With EVALUATION_SET, it also writes the paper's four submissions.
# usage: han2017.sh DATA [EVALUATION_SET]; common.sh lists the environment variables.
source "$(dirname "$0")/common.sh"
EVALUATION_SET=${2:-}
choose_recipes han2017
choose_labels

has_mono_files() { [[ $(asctool info "$DATA" --json) =~ \"channels\":\ \{[^}]*\"1\": ]]; }

# Mono is a member of the ensembles only if it has to replace the views lr and ms.
background_views=(bs:{21,43,87}x{1,11})
if ! has_audio; then
  # Log-mels allow only background subtraction. Its kernels of 0.5, 1 and 2 s depend on their frame rate.
  read -ra background_views < <(python3 "$SCRIPT_DIRECTORY/tables.py" background-views "$DATA/frontend.json")
  views=(mono "${background_views[@]}")
  member_views=("${views[@]}")
elif has_mono_files; then
  views=(mono hpss "${background_views[@]}")
  member_views=("${views[@]}")
else
  views=(mono lr ms hpss "${background_views[@]}")
  member_views=("${views[@]:1}")
fi

# Each view gets different seeds. With equal seeds, the members would have equal initial weights and correlated errors.
get_first_seed() { # VIEW
  local index
  for index in "${!views[@]}"; do
    [[ ${views[index]} != "$1" ]] || echo $((100 * index))
  done
}

extract_features views papers "${views[@]/#/--view=}"
extract_features baseline mlp2017
cross_validate baseline baseline --recipe mlp2017 "${train_options[@]}" --set width=1
for view in "${views[@]}"; do
  cross_validate "${view/:/-}" views --view "$view" --recipe "han2017$recipe_suffix" \
    "${train_options[@]}" --seed "$(get_first_seed "$view")"
done

member_names=("${member_views[@]/:/-}")
for name in baseline "${views[@]/:/-}"; do
  asctool aggregate "$WORK/windows/$name.parquet" -o "$WORK/clips/$name.parquet"
  save_scores "$name" "$WORK/clips/$name.parquet"
done
tables=("${member_names[@]/#/$WORK/clips/}")
tables=("${tables[@]/%/.parquet}")
select_command=(asctool ensemble "${tables[@]}" --method select "${label_options[@]}")
asctool ensemble "${tables[@]}" -o "$WORK/clips/mean.parquet"
"${select_command[@]}" --save-weights "$WORK/weights.json" -o "$WORK/clips/selection.parquet"
save_scores mean "$WORK/clips/mean.parquet"
save_scores selection "$WORK/clips/selection.parquet"
"${select_command[@]}" --in-sample | save_scores selection-in-sample - --allow-seen
for view in "${background_views[@]/:/-}"; do
  [[ $view == *x1 ]] || compare_systems "$view" "${view%1}"
done
for name in "${member_names[@]}" mean; do
  compare_systems selection "$name"
done
python3 "$SCRIPT_DIRECTORY/tables.py" han2017 "$WORK/scores"

[[ $EVALUATION_SET ]] || exit 0
for view in "${member_views[@]}"; do
  asctool train "$WORK/features/views" "${label_options[@]}" --view "$view" --recipe "han2017$recipe_suffix" \
    "${train_options[@]}" --seed "$(get_first_seed "$view")" -o "$WORK/whole/${view/:/-}"
done
# The views are extracted once for all four submissions.
DATA=$EVALUATION_SET extract_features evaluation papers "${member_views[@]/#/--view=}"
write_submission() { # NUMBER MODEL_DIRECTORY [OPTION...]
  asctool predict "$WORK/features/evaluation" "${member_names[@]/#/--model=$WORK/$2/}" "${@:3}" \
    --relative-to "$EVALUATION_SET" --format dcase2017 -o "$WORK/submission$1.txt"
}
write_submission 1 models --weights "$WORK/weights.json"
write_submission 2 models
write_submission 3 whole --weights "$WORK/weights.json"
write_submission 4 whole
echo "Wrote $WORK/submission1.txt to submission4.txt."
