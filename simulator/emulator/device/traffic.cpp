#include "traffic.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace emu {
namespace {

constexpr double L2_BYTES_PER_SECOND = 5.2e12;
// These cover 4 GiB, far more than any cache. Forgetting them bounds the emulator's own memory.
constexpr size_t MAX_PAGES = 1 << 16;

}  // namespace

void Traffic::BeginCore(uint32_t cores) {
  cores_ = cores;
  now_ = launchStart_;
}

uint64_t Traffic::Fetch(size_t region, uint64_t begin, uint64_t bytes) {
  if (lastUse_.size() > MAX_PAGES) {
    lastUse_.clear();
  }
  const auto capacity = static_cast<int64_t>(timing_.l2Bytes / LINE_BYTES);
  const uint64_t end = (begin + bytes - 1) / LINE_BYTES + 1;
  const auto now = static_cast<uint32_t>(now_);
  uint64_t missed = 0;
  for (uint64_t line = begin / LINE_BYTES; line < end;) {
    auto& page = lastUse_[uint64_t{region} << 40 | line / PAGE_LINES];
    for (const uint64_t stop = std::min(end, (line / PAGE_LINES + 1) * PAGE_LINES); line < stop;
         ++line) {
      const uint32_t used = std::exchange(page[line % PAGE_LINES], now);
      missed += used == 0 || std::abs(int64_t{now} - used) >= capacity;
    }
  }
  linesIn_ += missed;
  now_ += missed * cores_;
  return missed;
}

void Traffic::Add(const Rows& rows, bool write, bool bypassesL2) {
  const uint64_t unit = timing_.rowAlignment;
  const uint64_t leastUnits = (rows.bytes + unit - 1) / unit;
  for (uint64_t row = 0; row < rows.count; ++row) {
    const uint64_t begin = rows.begin + row * rows.pitch;
    // A misaligned row may straddle one piece more than its length needs.
    const uint64_t units = (begin % unit + rows.bytes + unit - 1) / unit;
    if (bypassesL2) {
      hbmBytes_ += units * unit;
      continue;
    }
    const uint64_t missedBytes = Fetch(rows.region, begin, rows.bytes) * LINE_BYTES;
    const uint64_t extraBytes = (units - leastUnits) * unit;
    if (write) {
      storedBytes_ += rows.bytes + extraBytes;
    } else if (missedBytes == 0) {
      l2Bytes_ += rows.bytes + extraBytes;
    } else {
      hbmBytes_ += missedBytes + extraBytes;
      l2Bytes_ += rows.bytes - std::min(rows.bytes, missedBytes);
    }
  }
}

// What is stored stays in the cache for as long as everything fits. After that, all of it goes on
// to HBM.
double Traffic::EndLaunch() {
  dirtyBytes_ += storedBytes_;
  if (linesIn_ * LINE_BYTES <= timing_.l2Bytes) {
    l2Bytes_ += storedBytes_;
  } else {
    hbmBytes_ += std::exchange(dirtyBytes_, 0);
  }
  storedBytes_ = 0;
  launchStart_ = linesIn_ + 1;
  return std::exchange(hbmBytes_, 0) / timing_.hbmBytesPerSecond +
         std::exchange(l2Bytes_, 0) / L2_BYTES_PER_SECOND;
}

}  // namespace emu
