// Reads handwritten digits with a model that `examples/mnist.py --save` has written.
//
//   gunzip -k t10k-images-idx3-ubyte.gz
//   digits model.safetensors t10k-images-idx3-ubyte

#include <minigrad/minigrad.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

constexpr int64_t kSide = 28, kHeaderBytes = 16;

// An IDX file of MNIST's, with its pixels from 0 to 1.
mg::Tensor read_images(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const int64_t pixels = std::ssize(bytes) - kHeaderBytes;
  if (!bytes.starts_with(std::string_view("\0\0\x08\x03", 4)) || pixels <= 0 ||
      pixels % (kSide * kSide) != 0) {
    throw std::runtime_error(std::string(path) + " is no unpacked IDX file of 28 x 28 images");
  }
  const mg::Tensor images =
      mg::allocate_tensor({pixels / (kSide * kSide), 1, kSide, kSide}, mg::DType::UInt8);
  bytes.copy(images->data_as<char>(), pixels, kHeaderBytes);
  return mg::cast(images, mg::DType::Float32) / 255;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: digits MODEL IMAGES");
  mg::initialize();
  const mg::Model model = mg::Model::load(arguments[1]);
  const mg::Tensor scores = model.run({read_images(arguments[2])})[0];
  const mg::Tensor digits = mg::argmax(scores, 1, false);
  for (int64_t i = 0; i < digits->shape[0].value(); ++i) std::cout << digits->data_as<int64_t>()[i];
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
