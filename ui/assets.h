#ifndef TIEPOINT_UI_ASSETS_H_
#define TIEPOINT_UI_ASSETS_H_

#include <optional>
#include <string_view>

namespace tiepoint::ui {

// The contents of a file of ui/page, or of "plotly.min.js". embed.sh writes its definition.
std::optional<std::string_view> FindAsset(std::string_view name);

}  // namespace tiepoint::ui

#endif  // TIEPOINT_UI_ASSETS_H_
