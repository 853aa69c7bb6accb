#ifndef TIEPOINT_RPC_CAPABILITIES_H_
#define TIEPOINT_RPC_CAPABILITIES_H_

#include <algorithm>

#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// The messages are a v1::Join or a v1::Joined.

template <typename Greeting>
void AddOwnCapabilities(Greeting& greeting) {
  for (int number = v1::CAPABILITY_UNSPECIFIED + 1; number <= v1::Capability_MAX; ++number)
    greeting.add_capabilities(static_cast<v1::Capability>(number));
}

template <typename Greeting>
bool HasCapability(const Greeting& greeting, v1::Capability capability) {
  return std::ranges::count(greeting.capabilities(), capability) > 0;
}

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_CAPABILITIES_H_
