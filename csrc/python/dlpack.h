#pragma once

#include <cstdint>

// The binary layout of DLPack 1, by which array libraries lend each other memory.
namespace mg::dlpack {

inline constexpr int32_t kHost = 1, kCuda = 2, kPinnedHost = 3, kManaged = 13;
inline constexpr uintptr_t kLegacyStream = 1;
inline constexpr uint64_t kReadOnly = 1, kCopied = 2;

struct Element {
  enum : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };
  uint8_t code, bits;
  uint16_t lanes = 1;
  bool operator==(const Element&) const = default;
};

struct View {
  void* data;
  int32_t device_type, device_index, rank;
  Element element;
  const int64_t *shape, *strides;  // strides count elements, and are null for row-major order
  uint64_t byte_offset;
};

// A consumer renames the capsule that holds a loan, and then has to call `release` once.
struct LegacyLoan {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  View view;
  void* lender;
  void (*release)(LegacyLoan*);
};

struct VersionedLoan {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major = 1, minor = 0;
  void* lender;
  void (*release)(VersionedLoan*);
  uint64_t flags;
  View view;
};

}  // namespace mg::dlpack
