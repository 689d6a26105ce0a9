#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace mg {

// What `static.save_inference_model` has written. Copies share it, and several threads may run it.
class Model {
 public:
  struct Input {
    std::string name;
    DType dtype;
    Ints shape;  // -1 for a free size
  };

  // Raises an Error with the cause if the file is bad. It runs nothing that the file holds.
  static Model load(const std::string& path, Device device = {});

  const std::vector<Input>& inputs() const;
  // Takes a tensor for each of those. The results share no memory with anything.
  Tensors run(const Tensors& inputs) const;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};

}  // namespace mg
