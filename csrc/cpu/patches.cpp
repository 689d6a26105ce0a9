#include "cpu/patches.h"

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

// A copy between a strided operand and scratch. Its axes are those of the copy to scratch.
struct Box {
  int64_t scratch_offset, operand_offset;
  CopyAxis channels, rows, images, columns;
};

// Calls body(scratch offset, operand offset, planes, rows, columns) on three-dimensional slices.
// They keep scratch sequential, unless the channels must be transposed.
template <class Body>
void for_each_slice(const Box& box, const Body& body) {
  const bool by_image = box.images.size == 1 || box.channels.from == 1;
  if (!by_image && box.rows.size == 1)
    return body(box.scratch_offset, box.operand_offset, box.images, box.channels, box.columns);
  const CopyAxis outer = by_image ? box.images : box.channels;
  for (int64_t i = 0; i < outer.size; ++i) {
    body(box.scratch_offset + i * outer.to, box.operand_offset + i * outer.from,
         by_image ? box.channels : box.rows, by_image ? box.rows : box.images, box.columns);
  }
}

template <class T>
void read(const Box& box, Elements operand, T* scratch) {
  for_each_slice(box, [&](int64_t to, int64_t from, auto... axes) {
    read_block(scratch + to, operand + from, axes...);
  });
}

template <class T>
void write(const Box& box, const T* scratch, Elements operand, bool accumulate) {
  for_each_slice(box, [&](int64_t from, int64_t to, auto... axes) {
    if (!accumulate) return write_block(operand + to, scratch + from, reversed(axes)...);
    copy_block(BlockCopy<T>{operand.as<T>() + to, scratch + from, reversed(axes)..., true});
  });
}

Box output_box(const PixelBlock& block, const int64_t* strides, CopyAxis channels, int64_t pitch) {
  return {0,
          block.offset(strides),
          channels,
          {block.rows, pitch, strides[2]},
          {block.images, block.columns, strides[0]},
          {block.columns, 1, strides[3]}};
}

}  // namespace

Patches::Patches(int64_t batch, ConvAxis height, ConvAxis width, int64_t pixels, bool merge_images)
    : height_(height), width_(width) {
  // Rows are cut only if they are very long, since a block of one row shares no input rows.
  const int64_t longest = height.output > 1 ? 2 * pixels : pixels;
  columns_ = Split::at_most(width.output, longest, width.output > longest ? kMostLanes : 1);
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
    plane_size_ += round_up((rows_.size + band.extra_rows) * pitch_, kMostLanes);
  }
  for (auto [band, row] : places) row_offsets_.push_back(bands_[band].offset + row * pitch_);
}

PixelBlock Patches::block(int64_t index) const {
  const int64_t image = take_digit(index, images_.count);
  const int64_t column = take_digit(index, columns_.count), row = index;
  return {images_.begin(image), images_.length(image),  rows_.begin(row),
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

// Calls body(box) for boxes that together cover all of the patches but the padding.
template <class Body>
void Patches::for_each_box(const PixelBlock& block, const int64_t* strides, int64_t channels,
                           const Body& body) const {
  for (const Band& band : bands_) {
    const int64_t top = block.row * height_.stride + band.first;
    const Range rows = inside(height_, top, block.rows + band.extra_rows);
    // With long strides a row is a matrix of pixels by kernel columns, to be transposed.
    if (width_.stride > 2 && width_.kernel > 3 && !is_padded() && width_.dilation == 1 &&
        strides[3] == 1) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        body(Box{channel * channel_size() + band.offset,
                 block.image * strides[0] + channel * strides[1] + top * strides[2] +
                     block.column * width_.stride,
                 {width_.kernel, plane_size_, 1},
                 {rows.size, pitch_, height_.stride * strides[2]},
                 {block.images, block.columns, strides[0]},
                 {block.columns, 1, width_.stride}});
      }
      continue;
    }
    for (int64_t tap = 0; tap < width_.kernel && rows.size > 0; ++tap) {
      const int64_t left = block.column * width_.stride + tap * width_.dilation - width_.padding;
      const Range columns = inside(width_, left, block.columns);
      if (columns.size <= 0) continue;
      body(Box{tap * plane_size_ + band.offset + rows.begin * pitch_ + columns.begin,
               block.image * strides[0] + (top + rows.begin * height_.stride) * strides[2] +
                   (left + columns.begin * width_.stride) * strides[3],
               {channels, channel_size(), strides[1]},
               {rows.size, pitch_, height_.stride * strides[2]},
               {block.images, block.columns, strides[0]},
               {columns.size, 1, width_.stride * strides[3]}});
    }
  }
}

template <class T>
void Patches::unfold(const PixelBlock& block, Images x, T* patches) const {
  for_each_box(block, x.strides, x.channels, [&](const Box& box) { read(box, x.data, patches); });
}

template <class T>
void Patches::fold(const PixelBlock& block, const T* patches, Images x) const {
  for_each_box(block, x.strides, x.channels,
               [&](const Box& box) { write(box, patches, x.data, true); });
}

bool Patches::is_run(const PixelBlock& block, const int64_t* strides) const {
  return images_.size == 1 && (block.columns == 1 || strides[3] == 1) &&
         (block.rows == 1 || strides[2] == pitch_);
}

template <class T>
void Patches::gather(const PixelBlock& block, Images y, T* runs, int64_t stride) const {
  if (has_gaps(block)) std::fill_n(runs, y.channels * stride, T{});
  read(output_box(block, y.strides, {y.channels, stride, y.strides[1]}, pitch_), y.data, runs);
}

template <class T>
void Patches::scatter(const PixelBlock& block, const T* runs, int64_t stride, Images y) const {
  write(output_box(block, y.strides, {y.channels, stride, y.strides[1]}, pitch_), runs, y.data,
        false);
}

template void Patches::unfold(const PixelBlock&, Images, float*) const;
template void Patches::unfold(const PixelBlock&, Images, double*) const;
template void Patches::fold(const PixelBlock&, const float*, Images) const;
template void Patches::fold(const PixelBlock&, const double*, Images) const;
template void Patches::gather(const PixelBlock&, Images, float*, int64_t) const;
template void Patches::gather(const PixelBlock&, Images, double*, int64_t) const;
template void Patches::scatter(const PixelBlock&, const float*, int64_t, Images) const;
template void Patches::scatter(const PixelBlock&, const double*, int64_t, Images) const;

}  // namespace mg::cpu
