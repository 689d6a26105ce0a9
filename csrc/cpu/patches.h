#pragma once

#include <vector>

#include "cpu/blocking.h"
#include "cpu/convolution.h"

namespace mg::cpu {

// Some channels of an NCHW operand with any strides.
struct Images {
  Elements data;
  const int64_t* strides;
  int64_t channels;
};

// A box of output pixels.
struct PixelBlock {
  int64_t image, images, row, rows, column, columns;

  // Of its first pixel, in an output-shaped operand.
  int64_t offset(const int64_t* strides) const {
    return image * strides[0] + row * strides[2] + column * strides[3];
  }
};

// Lays out the input under a block of output pixels so that, for each channel and tap, the elements
// that the pixels read are one contiguous run. Those runs are the rows of a Product.
//
// Pixels are ordered [row][image][column], and the input is copied to
// [channel][kernel column][input row][image][column]. A step down the kernel is then a step down
// the same copy, so the input is repeated once per kernel column, not once per tap as in im2col.
class Patches {
 public:
  // Blocks have about `pixels` pixels, and may span images only if `merge_images`.
  Patches(int64_t batch, ConvAxis height, ConvAxis width, int64_t pixels, bool merge_images);

  // Blocks at the same place in different images are consecutive.
  int64_t block_count() const { return images_.count * blocks_per_image(); }
  int64_t image_blocks() const { return images_.count; }
  int64_t blocks_per_image() const { return rows_.count * columns_.count; }
  PixelBlock block(int64_t index) const;

  // The length of a run. It includes a gap for each image that the last block lacks.
  int64_t run_length(const PixelBlock& block) const {
    return block.rows * pitch_ - (columns_.size - block.columns);
  }
  int64_t longest_run() const { return rows_.size * pitch_; }
  int64_t channel_size() const { return width_.kernel * plane_size_; }
  // The last run may be read to the end of a vector.
  int64_t size(int64_t channels) const { return channels * channel_size() + kMostLanes; }

  // Where the run of each [channel][kernel row][kernel column] starts.
  std::vector<int64_t> run_offsets(int64_t channels) const;
  bool runs_overlap() const { return bands_.size() < row_offsets_.size(); }

  // Whether a Product reads elements of no pixel. Left as they were, they could be slow denormals.
  bool has_gaps(const PixelBlock& block) const {
    return block.images < images_.size || run_length(block) % kMostLanes != 0;
  }
  bool is_padded() const { return height_.padding > 0 || width_.padding > 0; }
  // Blocks that agree in this leave the same elements of the patches to padding and gaps.
  int64_t outline(const PixelBlock& block) const {
    return 2 * (block.row * width_.output + block.column) + (block.images < images_.size);
  }
  // Writes all but the padding and the gaps. `fold` is the adjoint: it adds to `x`, which is of T.
  template <class T>
  void unfold(const PixelBlock& block, Images x, T* patches) const;
  template <class T>
  void fold(const PixelBlock& block, const T* patches, Images x) const;

  // Whether the block is already a run in each channel of an output-shaped operand.
  bool is_run(const PixelBlock& block, const int64_t* strides) const;
  // Copies between an output-shaped operand and one run per channel, `stride` apart.
  template <class T>
  void gather(const PixelBlock& block, Images y, T* runs, int64_t stride) const;
  template <class T>
  void scatter(const PixelBlock& block, const T* runs, int64_t stride, Images y) const;

 private:
  // Input rows `stride` apart, shared by the kernel rows that read overlapping parts of them.
  struct Band {
    int64_t first;       // the input row that output row 0 would start it at
    int64_t extra_rows;  // beyond one per output row
    int64_t offset;      // in a plane
  };

  template <class Body>
  void for_each_box(const PixelBlock& block, const int64_t* strides, int64_t channels,
                    const Body& body) const;

  ConvAxis height_, width_;
  Split images_, rows_, columns_;
  int64_t pitch_;           // of a row of pixels, across the images of a block
  int64_t plane_size_ = 0;  // of one channel and kernel column
  std::vector<Band> bands_;
  std::vector<int64_t> row_offsets_;  // in a plane, for each kernel row
};

}  // namespace mg::cpu
