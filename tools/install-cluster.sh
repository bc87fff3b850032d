#!/usr/bin/env bash
# Installs etcd and MinIO from conda-forge into .cluster/, where the cluster tests and benchmark look for them.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/.." && pwd)/.cluster"
if [ -x "$prefix/bin/etcd" ] && [ -x "$prefix/bin/minio" ]; then
  exit 0
fi
if ! command -v micromamba >/dev/null; then
  echo "install micromamba, or put etcd 3.4 or later and MinIO 2025-01 or later on PATH and skip this script" >&2
  exit 1
fi
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  etcd=3.4.16 minio-server=2025.01.20.14.49.07
