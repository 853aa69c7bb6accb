#include "shard/plan/cut_memo.h"

#include <cstddef>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

using Identity = std::tuple<const void*, const void*, const void*, bool>;

Identity IdentityOf(const Memory& memory) {
  return {memory.address, memory.indirect.get(), memory.owner.get(), memory.copy_later};
}

}  // namespace

absl::Status CutMemo::Append(const Declaration& uncut, Assemblies assemblies, Cut cut,
                             Declaration& out) {
  Key key{uncut.layout, uncut.parameters, std::move(assemblies)};
  absl::flat_hash_map<Identity, size_t> firsts(uncut.fragments.size());
  for (const Fragment& fragment : uncut.fragments) {
    const Memory& memory = fragment.view.memory;
    const size_t first = firsts.try_emplace(IdentityOf(memory), key.sources.size()).first->second;
    key.sources.push_back({fragment.view.runs, memory.indirect != nullptr, first});
  }
  if (key == key_) {
    out.layout += layout_;
    for (const auto& [fragment, source] : fragments_) {
      out.fragments.emplace_back(fragment).view.memory = uncut.fragments[source].view.memory;
    }
    return absl::OkStatus();
  }

  *this = {};
  Declaration made;
  TP_RETURN_IF_ERROR(cut(made));
  out.layout += made.layout;
  out.fragments.insert(out.fragments.end(), made.fragments.begin(), made.fragments.end());
  std::vector<std::pair<Fragment, size_t>> fragments;
  fragments.reserve(made.fragments.size());
  for (Fragment& fragment : made.fragments) {
    const auto source = firsts.find(IdentityOf(std::exchange(fragment.view.memory, {})));
    // Remember nothing if indirect memory has made a view for a fragment, as such a view is valid
    // for this call only.
    if (source == firsts.end()) return absl::OkStatus();
    fragments.emplace_back(std::move(fragment), source->second);
  }
  key_ = std::move(key);
  layout_ = std::move(made.layout);
  fragments_ = std::move(fragments);
  return absl::OkStatus();
}

}  // namespace tiepoint
