#include "core/gpu.h"

// For a build without the back end.
void mg::cuda::initialize() {}
