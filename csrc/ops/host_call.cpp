#include "ops/host_call.h"

namespace mg {

// kCanFail keeps it in its place, and kAnyDevices out of CUDA graphs.
Primitive host_call_op = Op{
    .name = "host_call",
    .tags = kCanFail | kAnyDevices,
    .inputs = {"input"},
    .schema = &kHostCall,
    .infer =
        [](Inference& c) {
          if (c.has_strides && !c.in[0]->is_contiguous()) c.fail("expected a contiguous tensor");
          Dims shape(c.attrs[kHostCall.leading]);
          shape.append(c.in[0]->shape);
          c.result(shape, c.in[0]->dtype);
        },
    .kernels = {
        {[](const Call& call) { call.attrs.payload_as<HostCall>().run(call.in[0], call.out[0]); },
         nullptr, kAllDTypes}}};

}  // namespace mg
