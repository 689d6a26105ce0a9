#pragma once

namespace mg {

// Registers the operations and the back ends. Call it once, before anything else.
void initialize();

}  // namespace mg
