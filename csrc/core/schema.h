#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "core/attrs.h"

// How an operation declares what it takes. apply() checks each call against that, so shape rules
// and kernels trust it, and the listing, Python and saved models get their names from it.
namespace mg {

// One tensor that an operation takes.
struct Input {
  enum Trait : uint8_t {
    kOptional = 1 << 0,  // may be null
    kRepeats = 1 << 1,   // stands for one or more, and comes last
    kRows = 1 << 2,      // has 2 dimensions
    kMatrix = 1 << 3,    // has 2 or more
    kImage = 1 << 4,     // has 4
    kIndex = 1 << 5,     // is int64
    kKey = 1 << 6,       // is a random state or key: two int64s
  };

  constexpr Input(std::string_view name = {}) : name(name), traits(0) {}
  constexpr Input(const char* name, int traits = 0) : name(name), traits(traits) {}

  std::string_view name;
  uint8_t traits;
};

struct Attribute {
  enum Kind : uint8_t {
    kInteger,
    kAxis,    // a dimension of the first input, counted from the front; in a list, they rise
    kOrder,   // a list of all those dimensions, in any order, or else empty if `least` is 0
    kFlag,    // false if it is left out
    kChoice,  // the position of one of the `choices`
    kSize,    // may be free, so its range is the shape rule's business
    kNumber,  // any Scalar
    kReal,    // a number within the range
    kDType,   // of the result: one of `dtypes`
  };
  static constexpr int kAnyCount = -1;

  std::string_view name = {};
  Kind kind = kInteger;
  int count = 1;
  double least = Dim::kLowest, most = INFINITY;
  std::string_view choices = {};  // with a space between
  DTypes dtypes = 0;

  // Where it lies in an Attrs.
  int position = 0;
  bool is_scalar = false;

  // Its items in a call that has been checked.
  SmallVector<Scalar, 6> items(const Attrs& attrs) const;
  std::string_view choice(int64_t position) const;  // empty if there is none
};

// The attributes of one or more operations. A struct derives from this and declares a Field for
// each, as those in schemas.h do. Too many for the array do not compile.
struct Schema {
  template <class T>
  using List = Field<std::span<const T>>;

  Attribute attributes[8] = {};
  int size = 0;
  int ints = 0, scalars = 0;  // how many the attributes take, without a list
  bool has_list = false;      // which takes the rest of the ints, so later attributes are scalars

 protected:
  // Beyond this, sums of sizes and offsets could overflow the kernels' tables.
  static constexpr int64_t kMaxWindow = INT32_MAX / 4;

  template <class T>
  constexpr Field<T> declare(Attribute attribute) {
    attribute.is_scalar = has_list || attribute.kind >= Attribute::kNumber;
    int& used = attribute.is_scalar ? scalars : ints;
    attribute.position = used;
    has_list |= attribute.count == Attribute::kAnyCount;
    if (attribute.count > 0 && attribute.kind != Attribute::kDType) used += attribute.count;
    attributes[size++] = attribute;
    return {attribute.position, attribute.is_scalar};
  }

  using Name = std::string_view;
  constexpr auto axis(Name name) { return declare<int64_t>({name, Attribute::kAxis}); }
  constexpr auto flag(Name name) { return declare<bool>({name, Attribute::kFlag}); }
  constexpr auto length(Name name) { return declare<Dim>({name, Attribute::kSize}); }
  constexpr auto number(Name name) { return declare<Scalar>({name, Attribute::kNumber}); }
  constexpr auto integer(Name name, double least = Dim::kLowest, double most = INFINITY) {
    return declare<int64_t>({name, Attribute::kInteger, 1, least, most});
  }
  constexpr auto real(Name name, double least = -INFINITY, double most = INFINITY) {
    return declare<double>({name, Attribute::kReal, 1, least, most});
  }
  // A setting of a sliding window, for one dimension or, as a Pair, for height and width.
  template <class T = Pair>
  constexpr auto window(Name name, double least = 1) {
    return declare<T>({name, Attribute::kInteger, sizeof(T) / sizeof(int64_t), least, kMaxWindow});
  }
  template <class Enum>
  constexpr auto choice(Name name, Name choices) {
    return declare<Enum>({.name = name, .kind = Attribute::kChoice, .choices = choices});
  }
  constexpr auto result_dtype(DTypes dtypes = kAllDTypes) {
    return declare<DType>({.name = "dtype", .kind = Attribute::kDType, .dtypes = dtypes});
  }

  constexpr List<Dim> lengths(Name name) {
    return declare<std::span<const Dim>>({name, Attribute::kSize, Attribute::kAnyCount});
  }
  constexpr List<int64_t> list(Name name, Attribute::Kind kind, double least = Dim::kLowest) {
    return declare<std::span<const int64_t>>({name, kind, Attribute::kAnyCount, least});
  }
};

// Those of a backward operation that has to be told the shape of its result.
template <class Forward>
struct WithShape : Forward {
  Schema::List<Dim> shape = this->lengths("shape");
};
template <class Forward>
inline constexpr WithShape<Forward> kWithShape = {};

}  // namespace mg
