// Estimates how long the memory that all cores share, HBM behind an L2 cache, needs for the copies.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

#include "chip.h"

namespace emu {

// Rows of a region in global memory. A region is taken to start on a line of the cache.
struct Rows {
  size_t region;
  uint64_t begin;
  uint64_t count;
  uint64_t bytes;  // Of each row.
  uint64_t pitch;
};

// The cache keeps a line until as many others as it holds have come in. The emulator runs the cores
// in turn, so it assumes that while one core brings in a line, each of the others does too.
class Traffic {
 public:
  explicit Traffic(const Timing& timing) : timing_(timing) {}

  void BeginCore(uint32_t cores);
  void Add(const Rows& rows, bool write, bool bypassesL2);
  // The seconds that the launch's copies take.
  double EndLaunch();

 private:
  static constexpr uint64_t LINE_BYTES = 512;
  static constexpr uint64_t PAGE_LINES = 128;

  // Brings the lines of a row into the cache, and gives the number that were not there.
  uint64_t Fetch(size_t region, uint64_t begin, uint64_t bytes);

  Timing timing_;
  // Time is counted in lines brought in, from 1. For each line, when it was last used, or 0.
  std::unordered_map<uint64_t, std::array<uint32_t, PAGE_LINES>> lastUse_;
  uint64_t launchStart_ = 1;
  uint64_t now_ = 1;
  uint32_t cores_ = 1;
  uint64_t linesIn_ = 0;  // Since the first launch.
  uint64_t hbmBytes_ = 0;
  uint64_t l2Bytes_ = 0;
  uint64_t storedBytes_ = 0;  // By this launch, into the cache.
  uint64_t dirtyBytes_ = 0;   // By earlier launches, and not yet written back.
};

}  // namespace emu
