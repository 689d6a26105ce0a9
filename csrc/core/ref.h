#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "core/allocator.h"

namespace mg {

// The base of objects that carry their own reference count and come from the pool.
class Counted {
 public:
  Counted() = default;
  Counted(const Counted&) = delete;
  virtual ~Counted() = default;

  static void* operator new(size_t bytes) { return allocate_object(bytes); }
  static void operator delete(void* block, size_t bytes) { release_object(block, bytes); }

 private:
  template <class T>
  friend class Ref;
  std::atomic<uint32_t> count_ = 1;
};

// A shared pointer to a Counted. T may be incomplete wherever the pointer is not followed.
template <class T>
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(other.object_) {
    if (object_) object_->count_.fetch_add(1, std::memory_order_relaxed);
  }
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  [[gnu::always_inline]] ~Ref() {
    if (object_) let_go();
  }

  template <class... Args>
  static Ref make(Args&&... args) {
    Ref ref;
    ref.object_ = new T(std::forward<Args>(args)...);
    return ref;
  }

  T* get() const { return static_cast<T*>(object_); }
  T* operator->() const { return get(); }
  T& operator*() const { return *get(); }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Ref&) const = default;  // identity
  bool unique() const { return object_->count_.load(std::memory_order_acquire) == 1; }

 private:
  // The only owner needs no atomic write, and most tensors have just one.
  void let_go() {
    if (unique() || object_->count_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete object_;
  }

  Counted* object_ = nullptr;
};

}  // namespace mg
