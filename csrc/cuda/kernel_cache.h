#pragma once

#include <functional>
#include <string>

namespace mg::cuda {

// The machine code that an earlier process has left for this key, or else what `compile` gives,
// which is then left for later ones. The key holds all that the code depends on. A folder that
// cannot be written, or a damaged file, only costs the compiling.
std::string cached_code(const std::string& key, const std::function<std::string()>& compile);

}  // namespace mg::cuda
