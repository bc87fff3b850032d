#!/usr/bin/env bash
# Development tasks for the Python client. They need Go and python3, and keep their environment in .venv
# at the repository's root.
set -euo pipefail
cd "$(dirname "$0")/../.."
project=client/python
bin=$PWD/.venv/bin
export UV_SYSTEM_CERTS=1 VIRTUAL_ENV=$PWD/.venv

bootstrap() {
  [ -x "$bin/uv" ] && return
  python3 -m venv .venv
  "$bin/pip" install --quiet "$(grep -o '^uv==[^ ]*' $project/requirements-dev.txt || echo uv)"
}

setup() {
  local stamp
  stamp=$(cat $project/requirements-dev.txt $project/pyproject.toml | cksum)
  [ "$stamp" = "$(cat .venv/stamp 2>/dev/null)" ] && return
  bootstrap
  "$bin/uv" pip sync --quiet $project/requirements-dev.txt
  "$bin/uv" pip install --quiet --no-deps --no-build-isolation --editable $project
  echo "$stamp" >.venv/stamp
}

task=${1:-}
shift || true
case $task in
setup)
  setup
  ;;
test)
  setup
  cd $project && "$bin/pytest" "$@"
  ;;
test-models)
  setup
  cd $project && "$bin/pytest" -m download "$@"
  ;;
bench)
  setup
  "$bin/uv" pip install --quiet --requirement bench/requirements.txt
  "$bin/python" -m bench "$@"
  ;;
lint)
  setup
  "$bin/ruff" check --config $project/pyproject.toml .
  "$bin/ruff" format --config $project/pyproject.toml --check --exclude '*.md' .
  "$bin/mypy" --config-file $project/pyproject.toml
  ;;
generate)
  bootstrap
  # Generated code loads only under a protobuf at least as new as its generator, so this is the oldest
  # release that Flower allows.
  "$bin/uv" run --quiet --no-project --isolated --with grpcio-tools==1.68.1 python -m grpc_tools.protoc \
    -I proto --python_out=$project/src --pyi_out=$project/src proto/optstate/v1/*.proto
  ;;
lock)
  bootstrap
  cd $project && "$bin/uv" pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
    --no-annotate --custom-compile-command "$project/dev.sh lock" --output-file requirements-dev.txt pyproject.toml "$@"
  "$bin/uv" pip compile --quiet --universal --python-version 3.11 --group bench --constraint requirements-dev.txt \
    --no-annotate --custom-compile-command "$project/dev.sh lock" --output-file ../../bench/requirements.txt "$@"
  ;;
*)
  echo "usage: $0 setup | test [PYTEST ARGUMENTS] | test-models | bench [ARGUMENTS] | lint | generate | lock [--upgrade]" >&2
  exit 2
  ;;
esac
