#pragma once

namespace mg {

void register_recurrent_ops();

}  // namespace mg
