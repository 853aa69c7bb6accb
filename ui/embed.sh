#!/usr/bin/env bash
# Prints the C++ source for assets.h, from the given files and the build environment's Plotly.
set -euo pipefail
plotly=$(python -c 'import importlib.util as u; print(*u.find_spec("plotly").submodule_search_locations)')
echo '#include "ui/assets.h"'
echo 'using namespace std::string_view_literals;'
echo 'std::optional<std::string_view> tiepoint::ui::FindAsset(std::string_view name) {'
for file in "$@" "$plotly/package_data/plotly.min.js"; do
  printf 'if (name == "%s") return R"end_of_asset(' "${file##*/}"
  cat "$file"
  echo ')end_of_asset"sv;'
done
echo 'return std::nullopt; }'
