#!/usr/bin/env bash
# Runs tests/mmdetection with the real packages, which it installs under build/ and links. They use this
# Python's torch and test libraries.
#   SETS    "onedl" for the maintained forks, "openmmlab" for the last releases of the originals; default both
#   MODULE  the Python module to run instead of the tests
# Arguments go to pytest, or to that module.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A packages=(
  [onedl]="onedl-mmcv==2.3.6 onedl-mmengine==0.10.12 onedl-mmdetection==3.5.1 onedl-mmrotate==1.2.1
    imaug imageio lazy_loader scikit-image"
  [openmmlab]="mmcv-lite==2.1.0 mmengine==0.10.7 mmdet==3.3.0" # no MMRotate release accepts this mmdet
  [common]="addict pycocotools rich scipy six termcolor terminaltables yapf"
)

install() {
  local folder=build/mmcv/$1 wanted
  wanted="$(python -V) ${packages[$1]}"
  [[ -f $folder/installed && $(<"$folder/installed") == "$wanted" ]] && return
  rm -rf "$folder"
  # shellcheck disable=SC2086
  python -m pip install --quiet --no-compile --no-deps --target "$folder" ${packages[$1]}
  echo "$wanted" >"$folder/installed"
}

install common
for set in ${SETS:-onedl openmmlab}; do (
  [[ -v packages[$set] ]] || { echo "SETS may hold onedl and openmmlab, got $set" >&2; exit 1; }
  install "$set"
  export ROIOPS_MMCV=$set PYTHONPATH=$PWD:$PWD/build/mmcv/$set:$PWD/build/mmcv/common
  python -m roiops link-mmcv
  # shellcheck disable=SC2086
  python -m ${MODULE:-pytest tests/mmdetection} "$@"
) done
