#!/usr/bin/env bash
# Trains the model `tut2016` on TUT Acoustic Scenes 2016, and copies it into the package.
# usage: tut2016.sh DATA, a directory of log-mels with their frontend.json and meta.txt
source "$(dirname "$0")/common.sh"

create_work_directory work/tut2016
# Short stretches keep the latency of a live stream low.
extract_features mono papers --stretch 10
asctool train "$WORK/features/mono" "${label_options[@]}" --recipe "$SCRIPT_DIRECTORY/tut2016.toml" -o "$WORK/model"
cp "$WORK/model/seed0.npz" "$SCRIPT_DIRECTORY/../asctool/builtin/tut2016.npz"
