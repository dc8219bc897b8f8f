# Functions and variables for the scripts in this directory. Every step resumes, so an interrupted script can be rerun.
#
#   WORK       the directory for features, models and tables (default: work/<paper>, or work/<paper>-fast)
#   SEEDS      the number of models per fold (default: 3, as in the papers)
#   RECIPES    fast or exact: the recipes for the papers' networks (default: exact if there is a GPU, otherwise fast)
#   BUDGET     additional options for each network's `asctool train`, such as "--epochs 4 --set width=0.25"
#   PROCESSES  the number of `asctool train` processes that share each cross-validation (default: 1)
set -euo pipefail
DATA=${1:?usage: $0 DATA, a directory with the layout of TUT Acoustic Scenes}
SCRIPT_DIRECTORY=$(dirname "$0")
read -ra train_options <<<"--seeds ${SEEDS:-3} ${BUDGET:-}"
label_options=(--labels "$DATA")
fold_options=(--cv)

create_work_directory() { # DEFAULT_DIRECTORY
  WORK=${WORK:-$1}
  mkdir -p "$WORK/scores"
}

has_official_folds() { [[ -d $DATA/evaluation_setup ]]; }

# DCASE 2013 has no official folds, and its labels are in the file names, such as bus01.wav.
choose_labels() {
  if ! has_official_folds; then
    label_options+=(--label-regex '^[A-Za-z]+')
    fold_options=(--folds 5)
  fi
}

has_gpu() { [[ ${CUDA_VISIBLE_DEVICES-0} != @(|-1) ]] && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# Set `recipe_suffix` to "-fast" or "", print the choice, and create the work directory.
choose_recipes() { # PAPER
  if [[ -z ${RECIPES:-} ]] && has_gpu; then
    RECIPES=exact
    # With an explicit device, a torch without CUDA support fails instead of training on the CPU for days.
    [[ ${BUDGET:-} == *--device* ]] || train_options+=(--device cuda)
  fi
  case ${RECIPES:-fast} in
  fast)
    recipe_suffix=-fast
    echo "Recipe: $1-fast. Set RECIPES=exact for the paper's width and schedule, which require a GPU."
    ;;
  exact)
    recipe_suffix=
    echo "Recipe: $1, as in the paper. Set RECIPES=fast for a narrower network and a shorter schedule."
    ;;
  *)
    echo "RECIPES=$RECIPES is invalid; set it to fast or exact" >&2
    exit 2
    ;;
  esac
  create_work_directory "work/$1$recipe_suffix"
}

# A data set of precomputed log-mels contains a frontend.json.
has_audio() { [[ ! -f $DATA/frontend.json ]]; }

extract_features() { # STORE FRONTEND [OPTION...]
  if has_audio; then
    asctool extract "$DATA" -o "$WORK/features/$1" --frontend "$2" "${@:3}"
  else
    asctool extract "$DATA" -o "$WORK/features/$1" --precomputed --frontend "$DATA/frontend.json" "${@:3}"
  fi
}

# Train models for each fold, and write their held-out predictions to windows/NAME.parquet.
cross_validate() { # NAME STORE [OPTION...]
  local process_count=${PROCESSES:-1}
  seq "$process_count" | xargs -P "$process_count" -I{} asctool train "$WORK/features/$2" "${label_options[@]}" \
    "${fold_options[@]}" -o "$WORK/models/$1" "${@:3}" --shard "{}/$process_count"
  asctool predict "$WORK/features/$2" -m "$WORK/models/$1" --held-out --windows -o "$WORK/windows/$1.parquet"
}

save_scores() { # NAME TABLE [OPTION...]
  asctool evaluate "$2" "${label_options[@]}" --json "${@:3}" >"$WORK/scores/$1.json"
}

# Pool the windows of SYSTEM with METHOD, and score each seed separately (NAME-single) and their ensemble (NAME).
evaluate_system() { # NAME SYSTEM METHOD
  asctool aggregate "$WORK/windows/$2.parquet" --method "$3" --keep model -o "$WORK/clips/$1-single.parquet"
  asctool aggregate "$WORK/windows/$2.parquet" --method "$3" -o "$WORK/clips/$1.parquet"
  save_scores "$1-single" "$WORK/clips/$1-single.parquet" --by model
  save_scores "$1" "$WORK/clips/$1.parquet"
}

# Compare two tables in clips/. The accuracy of a table with rows from several seeds is the mean over the seeds.
compare_systems() { # NAME BASELINE_NAME
  save_scores "$1.$2" "$WORK/clips/$1.parquet" --against "$WORK/clips/$2.parquet" --by model
}
