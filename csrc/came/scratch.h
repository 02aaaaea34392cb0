#pragma once

#include <new>

#include "common/ranges.h"

namespace basalt {

// Uninitialised memory on a cache-line boundary, taken before any thread starts.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(::operator new(size_t(count) * sizeof(T), kAlignment))) {}
  ~Scratch() { ::operator delete(data_, kAlignment); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* get() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};
  T* data_;
};

}  // namespace basalt
