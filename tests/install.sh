#!/usr/bin/env bash
# Installs HEAD from its wheel, its sdist and a git URL, with and without nvcc, each time with no extras,
# and tries it from outside the checkout. It builds the kernels four times, so `make test` leaves it out.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" checkout
python3 -m venv tools && tools/bin/pip install --quiet --constraint "$root/requirements-dev.txt" build
python3 -m venv user
mkdir sst2 && touch sst2/{train,test}.parquet  # reading them needs an extra

without_nvcc() { CUDACXX=/no/such/nvcc "$@"; }  # CMake would find the real one even off the PATH

check() {  # label, whether the CUDA module is expected
  echo "== $1"
  user/bin/dimkrum info | tee info.txt
  grep -q '^ *cpu  *yes' info.txt
  if grep -q 'cuda extension is not built' info.txt; then [ "$2" = no ]; else [ "$2" = yes ]; fi
  user/bin/dimkrum demo | tail -n 3
  if user/bin/dimkrum run --data-dir . 2>error.txt; then false; fi
  grep "'experiments' extra" error.txt
  user/bin/pip uninstall --quiet --yes dimkrum
}

install=(user/bin/pip install --quiet --no-cache-dir --constraint "$root/requirements-dev.txt")
has_nvcc=$(command -v nvcc >/dev/null && echo yes || echo no)
tools/bin/python -m build --outdir dist checkout >build.log  # builds the wheel from the sdist
"${install[@]}" dist/*.whl
check "wheel" "$has_nvcc"
without_nvcc "${install[@]}" dist/*.tar.gz
check "sdist, CPU only" no
"${install[@]}" "git+file://$work/checkout"
check "git URL" "$has_nvcc"
DIMKRUM_CUDA=0 "${install[@]}" "git+file://$work/checkout"
check "git URL, CPU only" no
echo "All installs work."
