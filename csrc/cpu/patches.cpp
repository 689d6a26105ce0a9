#include "cpu/patches.h"

#include <cstring>

namespace mg::cpu {
namespace {

struct Range {
  int64_t begin, size;
};

// The i in [0, count) for which first + i * stride lies inside the input.
Range inside(const ConvAxis& axis, int64_t first, int64_t count) {
  const auto steps = [&](int64_t distance) {
    return axis.stride == 1 ? distance : ceil_div(distance, axis.stride);
  };
  const int64_t begin = first < 0 ? steps(-first) : 0;
  const bool overruns = first + (count - 1) * axis.stride >= axis.input;
  return {begin, (overruns ? steps(axis.input - first) : count) - begin};
}

CopyAxis reversed(CopyAxis axis) { return {axis.size, axis.from, axis.to}; }

int64_t origin(const PixelBlock& block, int64_t image, const int64_t* strides) {
  return (block.image + image) * strides[0] + block.row * strides[2] + block.column * strides[3];
}

}  // namespace

Patches::Patches(int64_t batch, ConvAxis height, ConvAxis width, int64_t pixels, bool merge_images)
    : height_(height), width_(width) {
  // Rows are cut only if they are very long, since a block of one row shares no input rows.
  columns_ = Split::at_most(width.output, 2 * pixels, width.output > 2 * pixels ? 16 : 1);
  const bool whole_rows = columns_.count == 1;
  rows_ = Split::at_most(height.output, whole_rows ? pixels / columns_.size : 1);
  const bool merges = merge_images && whole_rows && rows_.count == 1;
  images_ = Split::at_most(batch, merges ? pixels / (rows_.size * columns_.size) : 1);
  pitch_ = images_.size * columns_.size;

  std::vector<std::pair<size_t, int64_t>> places;  // the band of each kernel row, and its row there
  for (int64_t tap = 0; tap < height.kernel; ++tap) {
    const int64_t first = tap * height.dilation - height.padding;
    const auto band = std::find_if(bands_.begin(), bands_.end(), [&](const Band& band) {
      const int64_t distance = first - band.first;
      return distance % height.stride == 0 &&
             distance / height.stride <= band.extra_rows + rows_.size;
    });
    const size_t index = band - bands_.begin();
    if (band == bands_.end()) bands_.push_back({first, 0, 0});
    bands_[index].extra_rows = (first - bands_[index].first) / height.stride;
    places.emplace_back(index, bands_[index].extra_rows);
  }
  for (Band& band : bands_) {
    band.offset = plane_size_;
    plane_size_ += round_up((rows_.size + band.extra_rows) * pitch_, 16);
  }
  for (auto [band, row] : places) row_offsets_.push_back(bands_[band].offset + row * pitch_);
}

PixelBlock Patches::block(int64_t index) const {
  const int64_t column = take_digit(index, columns_.count), row = take_digit(index, rows_.count);
  return {images_.begin(index), images_.length(index),  rows_.begin(row),
          rows_.length(row),    columns_.begin(column), columns_.length(column)};
}

std::vector<int64_t> Patches::run_offsets(int64_t channels) const {
  std::vector<int64_t> offsets;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t row_offset : row_offsets_) {
      for (int64_t tap = 0; tap < width_.kernel; ++tap) {
        offsets.push_back(channel * channel_size() + tap * plane_size_ + row_offset);
      }
    }
  }
  return offsets;
}

// Calls body(patch offset, input offset, planes, rows, columns) with the axes of a copy to the
// patches, for boxes that together cover everything but the padding.
template <class Body>
void Patches::for_each_box(const PixelBlock& block, const int64_t* strides, int64_t channels,
                           const Body& body) const {
  for (int64_t image = 0; image < block.images; ++image) {
    for (const Band& band : bands_) {
      const int64_t top = block.row * height_.stride + band.first;
      const Range rows = inside(height_, top, block.rows + band.extra_rows);
      for (int64_t tap = 0; tap < width_.kernel && rows.size > 0; ++tap) {
        const int64_t left = block.column * width_.stride + tap * width_.dilation - width_.padding;
        const Range columns = inside(width_, left, block.columns);
        if (columns.size <= 0) continue;
        body(tap * plane_size_ + band.offset + rows.begin * pitch_ + image * columns_.size +
                 columns.begin,
             (block.image + image) * strides[0] + (top + rows.begin * height_.stride) * strides[2] +
                 (left + columns.begin * width_.stride) * strides[3],
             CopyAxis{channels, channel_size(), strides[1]},
             CopyAxis{rows.size, pitch_, height_.stride * strides[2]},
             CopyAxis{columns.size, 1, width_.stride * strides[3]});
      }
    }
  }
}

template <class T>
void Patches::unfold(const PixelBlock& block, Images<const T> x, T* patches) const {
  if (height_.padding > 0 || width_.padding > 0 || block.images < images_.size) {
    std::memset(patches, 0, x.channels * channel_size() * sizeof(T));
  }
  for_each_box(block, x.strides, x.channels, [&](int64_t patch, int64_t input, auto... axes) {
    copy_block(BlockCopy<T>{patches + patch, x.data + input, axes...});
  });
}

template <class T>
void Patches::fold(const PixelBlock& block, const T* patches, Images<T> x) const {
  for_each_box(block, x.strides, x.channels, [&](int64_t patch, int64_t input, auto... axes) {
    copy_block(BlockCopy<T>{x.data + input, patches + patch, reversed(axes)..., true});
  });
}

bool Patches::is_run(const PixelBlock& block, const int64_t* strides) const {
  return images_.size == 1 && (block.columns == 1 || strides[3] == 1) &&
         (block.rows == 1 || strides[2] == pitch_);
}

template <class T>
void Patches::gather(const PixelBlock& block, Images<const T> y, T* runs, int64_t stride) const {
  if (block.images < images_.size) std::memset(runs, 0, y.channels * stride * sizeof(T));
  for (int64_t image = 0; image < block.images; ++image) {
    copy_block(BlockCopy<T>{runs + image * columns_.size,
                            y.data + origin(block, image, y.strides),
                            {y.channels, stride, y.strides[1]},
                            {block.rows, pitch_, y.strides[2]},
                            {block.columns, 1, y.strides[3]}});
  }
}

template <class T>
void Patches::scatter(const PixelBlock& block, const T* runs, int64_t stride, Images<T> y) const {
  for (int64_t image = 0; image < block.images; ++image) {
    copy_block(BlockCopy<T>{y.data + origin(block, image, y.strides),
                            runs + image * columns_.size,
                            {y.channels, y.strides[1], stride},
                            {block.rows, y.strides[2], pitch_},
                            {block.columns, y.strides[3], 1}});
  }
}

template void Patches::unfold(const PixelBlock&, Images<const float>, float*) const;
template void Patches::unfold(const PixelBlock&, Images<const double>, double*) const;
template void Patches::fold(const PixelBlock&, const float*, Images<float>) const;
template void Patches::fold(const PixelBlock&, const double*, Images<double>) const;
template void Patches::gather(const PixelBlock&, Images<const float>, float*, int64_t) const;
template void Patches::gather(const PixelBlock&, Images<const double>, double*, int64_t) const;
template void Patches::scatter(const PixelBlock&, const float*, int64_t, Images<float>) const;
template void Patches::scatter(const PixelBlock&, const double*, int64_t, Images<double>) const;

}  // namespace mg::cpu
