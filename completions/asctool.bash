_asctool() {
  local current=${COMP_WORDS[COMP_CWORD]} words=
  if ((COMP_CWORD == 1)); then
    words='extract augment train predict aggregate ensemble evaluate report search info plot export demo --help --version'
  elif [[ $current == -* ]]; then
    case ${COMP_WORDS[1]} in
    extract) words='-o --output --view --frontend --precomputed --embedding --like --stretch --channel --time-pattern --files-from --device --jobs -j --cluster --shard --skip-ok --prune --force --help' ;;
    augment) words='-o --output --mwfd --layout --speed --pitch --noise --snr --ir --seed --jobs -j --skip-ok --force --help' ;;
    train) words='-o --output --labels --init --cv --folds --fold --group-by --label-regex --label-column --columns --keep-leaks --train-list --name --view --recipe --set --epochs --seeds --seed --teacher --device --jobs -j --cluster --shard --force --help' ;;
    predict) words='-m --model -o --output --format --windows --timeline --smooth --timezone --time-pattern --held-out --weights --class-map --tagger --tag --relative-to --channel --top-k --min-confidence --files-from --device --jobs -j --cluster --shard --skip-ok --prune --force --help' ;;
    aggregate) words='-o --output --format --method --keep --every --site --timeline --smooth --timezone --time-pattern --calibration --weights --class-map --tag --top-k --min-confidence --prune --force --help' ;;
    ensemble) words='-o --output --format --method --labels --group-by --label-regex --label-column --columns --weights --save-weights --in-sample --top-k --min-confidence --prune --force --help' ;;
    evaluate) words='--labels --json --format --errors --report --excerpts --include-speech --against --name --by --class-map --partial --allow-seen --allow-leaks --group-by --label-regex --label-column --columns --force --help' ;;
    report) words='-o --output --review --site --timezone --time-pattern --calibration --lden-periods --excerpts --include-speech --audio --force --help' ;;
    search) words='--store --range --limit --include-query --view --relative-to -o --output --format --prune --force --help' ;;
    info) words='--json --labels --group-by --label-regex --label-column --columns --jobs -j --help' ;;
    plot) words='-o --output --clip --tsne --figure --labels --label-regex --label-column --columns --partial --allow-seen --allow-leaks --force --help' ;;
    export) words='-o --output --int8 --store --sample-rate --class-map --dcase --force --help' ;;
    demo) words='--excerpts --force --help' ;;
    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}
complete -o default -F _asctool asctool
