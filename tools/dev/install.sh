# shellcheck shell=bash
(($# > 0)) || die "usage: ./dev install ENVIRONMENT..."
for name in "$@"; do
  [[ -f $ROOT/tools/env/$name.yml ]] || die "there is no tools/env/$name.yml"
  environment "$name"
done
