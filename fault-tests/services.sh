#!/usr/bin/env bash
# Tests the web page in Chromium, the OTLP export, and workers on a real Temporal server with an S3 server.
# All are on loopback. Usage: services.sh [SESSIONS [PROFILE]].
# It needs chromium, and either micromamba or `temporal` and `minio` in PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
sessions=${1:-30} profile=${2:-dev}

PATH=$PWD/target/services/bin:$PATH
if ! command -v temporal >/dev/null || ! command -v minio >/dev/null; then
  micromamba create -y -q -p "$PWD/target/services" -c conda-forge temporalio-cli minio-server
fi
cargo build --locked --profile "$profile" --workspace --all-features --bin oncely --bin soak
built=target/${profile/#dev/debug}

"$built/soak" page "$built/oncely"
"$built/soak" telemetry "$built/oncely"

scratch=$(mktemp -d)
trap 'kill $(jobs -p); wait; rm -rf "$scratch"' EXIT
read -r temporal s3 < <(python3 -c 'import socket as s; print(*[it.getsockname()[1] for it in [s.create_server(("127.0.0.1", 0)) for _ in "ab"]])')
export TEMPORAL_ADDRESS=127.0.0.1:$temporal AWS_ENDPOINT=http://127.0.0.1:$s3 AWS_ALLOW_HTTP=true
export AWS_ACCESS_KEY_ID=loopback AWS_SECRET_ACCESS_KEY=only-for-this-test
mkdir -p "$scratch/s3/bucket" "$scratch/folder"
TEMPORAL_VERSION_CHECK_DISABLED=1 temporal server start-dev --headless --ip 127.0.0.1 --port "$temporal" --log-level never \
  --disable-config-file >/dev/null &
MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY MINIO_UPDATE=off MINIO_BROWSER=off \
  MINIO_CALLHOME_ENABLE=off HOME=$scratch minio server --quiet --address "127.0.0.1:$s3" "$scratch/s3" >/dev/null &
timeout 60 bash -c "until temporal operator namespace describe -n default && : </dev/tcp/127.0.0.1/$s3; do sleep 0.2; done" &>/dev/null

for journal in s3://bucket/oncely "$scratch/folder"; do
  echo "journal in ${journal%%/oncely}"
  ONCELY_JOURNAL=$journal timeout 600 "$built/soak" cluster "$sessions" "$built/oncely"
done

# A session of 200 steps has no more history than one of a few.
longest=$(temporal workflow list --output json | python3 -c 'import json, sys; print(max(int(it.get("historyLength", 0)) for it in json.load(sys.stdin)))')
echo "the longest workflow history has $longest events"
((longest > 0 && longest < 60))
