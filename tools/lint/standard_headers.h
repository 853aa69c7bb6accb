// The first layer of what clang-tidy is given precompiled. It keeps the bodies of its functions,
// because they instantiate our own templates, which would otherwise go unchecked.

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <thread>
#include <variant>
#include <vector>
