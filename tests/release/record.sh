#!/usr/bin/env bash
# Runs a released commit on the CPU, and saves its client and what it writes:
#   PATH=$PWD/.venv/bin:$PATH tests/release/record.sh fe0ebd3 tests/release/0.1.0
# The folder must already hold a caches.toml.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
out=$(realpath "$2")
source=$(mktemp -d)
server=
trap 'kill $server; wait; rm -r "$source"' EXIT
git archive "$1" | tar --extract --directory "$source"
cd "$source"
export PYTHONPATH=$source:$source/kernels:$source/client MQA_DEVICE=cpu MQA_ADDRESS=127.0.0.1:50951

python -m mqa_server serve --port 50951 --metrics-port 0 --config-file "$out/caches.toml" &
server=$!
for _ in $(seq 30); do python -m mqa_server info > /dev/null && break; done

python - "$out/caches.json" <<'PYTHON'
import dataclasses, json, os, sys
from mqa_client import Client

client = Client(os.environ["MQA_ADDRESS"])
caches = {}
for cache in client.list_caches():
    spec = dataclasses.asdict(cache.spec)
    caches[cache.name] = {"layers": cache.layers, "num_blocks": cache.num_blocks, "spec": spec}
    client.delete_cache(cache.name)
print(json.dumps(caches, indent=2), file=open(sys.argv[1], "w"))
PYTHON
python "$here/program.py" $MQA_ADDRESS "$out/answers.npz"
python "$here/blocks.py" $MQA_ADDRESS "$out/blocks.npz"

rm -f "$out/tuning.json"
tune() {
    python -m mqa_server tune --output "$out/tuning.json" --heads 8 --context 1024 \
        --split-kv 3 --split-kv 5 --split-kv 7 --repeats 1 "$@"
}
tune --operation logits --format mxfp4 --batch 1 --batch 4
tune --operation select --layout shuffled --k 16 --batch 1 --batch 4
tune --operation attend --kv-heads 2 --batch 1 --batch 4
tune --operation attend --kv-heads 2 --dtype fp8_e4m3fn --layout shuffled --token-scales

python -m mqa_server selftest --output "$out/selftest.json"
python -m build --wheel --outdir "$out" client
